#include "autograd/ops/kernel_product.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/gemm.h"

namespace tessera::ops {

using kernels::Matrix;

at::Tensor WithUnitStride(const at::Tensor& x) {
  return x.stride(-1) == 1 || x.stride(-2) == 1 ? x.detach() : Dense(x);
}

Cost CostOf(const at::Tensor& factor, const at::Tensor& product) {
  return {Cost::Kind::kProduct,
          2 * static_cast<double>(factor.size(-1)) * static_cast<double>(product.numel())};
}

void GemmOnThreads(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  const int64_t threads =
      std::clamp<int64_t>(c.rows * c.columns * a.columns / kProductGrain, 1, at::get_num_threads());
  // Each thread packs its own rows and columns, so their parts are as square as can be.
  const auto edges = [&](int64_t down) { return c.rows / down + c.columns / (threads / down); };
  int64_t down = 1;
  for (int64_t other = 2; other <= threads; ++other) {
    if (threads % other == 0 && edges(other) < edges(down)) down = other;
  }
  ParallelFor(threads, 1, [&](Range parts) {
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      const Range rows = SplitRange(c.rows, down, part % down);
      const Range columns = SplitRange(c.columns, threads / down, part / down);
      if (rows.size() == 0 || columns.size() == 0) continue;
      kernels::Gemm(a.Rows(rows), b.Columns(columns), addend.Rows(rows).Columns(columns),
                    c.Rows(rows).Columns(columns));
    }
  });
}

}  // namespace tessera::ops
