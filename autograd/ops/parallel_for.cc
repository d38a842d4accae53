#include "autograd/ops/parallel_for.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <algorithm>

namespace tessera::ops {

void ParallelFor(int64_t size, int64_t grain, const std::function<void(Range)>& body) {
  if (size == 0) return;
  const int64_t parts = std::min<int64_t>(at::get_num_threads(), size / grain);
  if (parts <= 1) return body({0, size});

  // TensorIterator's loop is compiled into libtorch. It hands each thread some of the parts'
  // numbers.
  const at::Tensor numbers = at::arange(parts, at::kLong);
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t count) {
        const auto* part = reinterpret_cast<const int64_t*>(data[0]);
        for (int64_t i = 0; i < count; ++i) body(SplitRange(size, parts, part[i]));
      },
      /*grain_size=*/1);
}

void ForRows(int64_t rows, int64_t width, const std::function<void(Range)>& body) {
  ParallelFor(rows, CeilDiv(at::internal::GRAIN_SIZE, std::max<int64_t>(width, 1)), body);
}

}  // namespace tessera::ops
