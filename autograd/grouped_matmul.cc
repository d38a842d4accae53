#include "autograd/grouped_matmul.h"

#include <ATen/ATen.h>

#include "autograd/differentiable.h"
#include "autograd/fp8.h"
#include "autograd/multiplier.h"
#include "autograd/replay.h"
#include "parallel/range.h"

namespace tessera {
namespace {

at::Tensor RowsOf(const at::Tensor& x, Range range) {
  return x.narrow(0, range.begin, range.size());
}

// `saved` has the scales, the packed input and then the weights.
Factor ReadyWeight(const Multiplier& by, const Tensors& saved, size_t group) {
  return by.Ready(Multiplier::Pack(saved[group + 2], saved[0], group + 1, fp8::kValues));
}

Tensors Gradients(const Backward& in, const Multiplier& by, const std::vector<Range>& groups) {
  const Factor x = Multiplier::Packed(in.saved[1], in.saved[0], 0, fp8::kValues);
  const Factor dy =
      Multiplier::Pack(in.grads[0], by.Scales(in.grads, fp8::kGradients), 0, fp8::kGradients);
  Tensors gradients(groups.size() + 1);  // Autograd rounds them to the inputs' dtype.
  if (in.wanted[0]) gradients[0] = at::empty(x.values.sizes(), in.grads[0].options());
  for (size_t i = 0; i < groups.size(); ++i) {
    const at::Tensor& weight = in.saved[i + 2];
    if (groups[i].size() == 0) {
      if (in.wanted[i + 1]) gradients[i + 1] = at::zeros_like(weight);
      continue;
    }
    const Factor rows = by.Ready(dy.Narrowed(0, groups[i]));
    if (in.wanted[0]) {
      by.Into(RowsOf(gradients[0], groups[i]), {{rows, ReadyWeight(by, in.saved, i)}});
    }
    if (!in.wanted[i + 1]) continue;
    gradients[i + 1] =
        by.GradientOf(in, i + 1, rows.Transposed(), by.Ready(x.Narrowed(0, groups[i])));
  }
  return gradients;
}

}  // namespace

at::Tensor GroupedMatmul(const at::Tensor& x, const Tensors& weights,
                         const std::vector<int64_t>& rows, int64_t out,
                         const MatmulOptions& options) {
  TORCH_CHECK(x.dim() == 2 && weights.size() == rows.size(),
              "A grouped product needs a matrix, and a count of rows for each weight");
  std::vector<Range> groups;
  int64_t end = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    TORCH_CHECK(rows[i] == 0 || (rows[i] > 0 && weights[i].sizes().equals({out, x.size(1)})),
                "A weight of shape ", weights[i].sizes(), " cannot turn ", rows[i], " rows of ",
                x.size(1), " features into ", out);
    groups.push_back({end, end + rows[i]});
    end += rows[i];
  }
  TORCH_CHECK(end == x.size(0), "The groups have ", end, " rows, but the input has ", x.size(0));

  const Multiplier by(options, x);
  const Tensors inputs = Joined({x}, weights);
  const auto find_scales = [&] { return by.Scales(inputs, fp8::kValues); };
  const at::Tensor scales =
      options.fp8 ? Replay::Costly(find_scales, Replay::Kind::kFp8Scale) : at::Tensor();
  const Factor packed = Multiplier::Pack(x, scales, 0, fp8::kValues);
  const Tensors saved = Joined({scales, packed.values}, weights);

  const at::Tensor y = Replay::Costly([&] {
    at::Tensor product = at::empty({end, out}, x.options());
    for (size_t i = 0; i < groups.size(); ++i) {
      if (groups[i].size() == 0) continue;
      by.Into(RowsOf(product, groups[i]),
              {{by.Ready(packed.Narrowed(0, groups[i])), ReadyWeight(by, saved, i).Transposed()}});
    }
    return product;
  });
  return Differentiable("GroupedMatmul", inputs, {y}, saved,
                        [by, groups](const Backward& in) { return Gradients(in, by, groups); })[0];
}

}  // namespace tessera
