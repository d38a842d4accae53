#include "autograd/ops/convolution.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "autograd/differentiable.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/ops/parallel_for.h"
#include "kernels/cpu/convolution.h"

namespace tessera::ops {
namespace {

// Each fixed block of tokens sums its own part of the weight's gradient, so the result does not
// depend on the thread count.
constexpr int64_t kConvolvedBlock = 128;

at::Tensor ReferenceConvolution(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& positions) {
  const int64_t edge = weight.size(1) - 1;
  const at::Tensor padded = at::constant_pad_nd(Widened(x), {0, 0, edge, 0});
  const at::Tensor taps = Widened(weight);
  at::Tensor sum;
  for (int64_t lag = 0; lag <= edge; ++lag) {
    at::Tensor term = padded.narrow(1, edge - lag, x.size(1)) * taps.select(1, edge - lag);
    if (positions.defined()) term = term.masked_fill(positions.lt(lag).unsqueeze(2), 0);
    sum = lag == 0 ? term : sum + term;
  }
  return at::silu(sum).to(x.dtype());
}

// Reverses the taps of [..., taps, channels], between the weight's order and the kernels'.
at::Tensor WithTapsReversed(const at::Tensor& x) {
  Tensors taps = x.unbind(-2);
  std::ranges::reverse(taps);
  return at::stack(taps, -2);
}

// `saved` is x as rows, the weights by lag, and each token's reach.
kernels::ConvolvedRows ConvolvedRowsOf(const Tensors& saved) {
  return {MatrixOf(saved[0]), MatrixOf(saved[1]), DataOf<int64_t>(saved[2])};
}

Tensors ConvolutionBackward(const Backward& in) {
  const at::Tensor& weights = in.saved[1];
  const at::Tensor dy = AsRows(in.grads[0]);
  const at::Tensor dx = at::empty(dy.sizes(), dy.options());
  const int64_t blocks = CeilDiv(dy.size(0), kConvolvedBlock);
  const at::Tensor parts = at::empty({blocks, weights.size(0), weights.size(1)}, weights.options());
  const kernels::ConvolvedRows rows = ConvolvedRowsOf(in.saved);
  if (IsOnGpu(dy)) {
    const at::Tensor dsums = at::empty(dy.sizes(), weights.options());
    Launch(gpu::ConvolutionBackward{rows, MatrixOf(dy), MatrixOf(dsums), MatrixOf(dx),
                                    MatrixOf(AsMatrix(parts)), kConvolvedBlock},
           {dy, in.saved[0], dsums});
    Charge({dsums, dx});
    Charge({dsums, in.saved[0], parts});
  } else {
    parts.zero_();
    Launch({dy, in.saved[0], dx}, {}, [&] {
      ForRows(blocks, kConvolvedBlock * dy.size(1), [&](Range own) {
        for (int64_t block = own.begin; block < own.end; ++block) {
          const int64_t first = block * kConvolvedBlock;
          kernels::ConvolveBackward(rows, {first, std::min(first + kConvolvedBlock, rows.x.rows)},
                                    MatrixOf(dy), MatrixOf(dx),
                                    At<float>(parts, block * weights.numel()));
        }
      });
    });
  }
  return {dx.view(in.grads[0].sizes()), WithTapsReversed(parts.sum(0)).t()};
}

}  // namespace

at::Tensor CausalConvolution(const at::Tensor& x, const at::Tensor& weight,
                             const at::Tensor& positions, Kernels kernels) {
  TORCH_CHECK(x.dim() == 3 && weight.dim() == 2 && weight.size(0) == x.size(2) &&
                  weight.size(1) > 0 &&
                  (!positions.defined() || positions.sizes() == x.sizes().slice(0, 2)),
              "A convolution of ", x.sizes(), " cannot use a weight of shape ", weight.sizes(),
              positions.defined() ? c10::str(" with positions of shape ", positions.sizes()) : "");
  CheckDevices({x, weight, positions});
  if (Choose(Op::kConvolution, kernels, x) == Form::kReference) {
    return ReferenceConvolution(x, weight, positions);
  }
  at::Tensor reach = at::arange(x.size(1), x.options().dtype(at::kLong))
                         .clamp_max(weight.size(1) - 1)
                         .expand({x.size(0), -1});
  if (positions.defined()) reach = at::minimum(reach, positions.clamp_min(0));
  const Tensors saved = {AsRows(x),
                         WithTapsReversed(weight.detach().to(at::kFloat).t()).contiguous(),
                         reach.contiguous()};
  const kernels::ConvolvedRows rows = ConvolvedRowsOf(saved);
  const at::Tensor y = at::empty(x.sizes(), x.options());
  const kernels::Matrix target = MatrixOf(AsMatrix(y));
  if (IsOnGpu(x)) {
    Launch(gpu::Convolution{rows, target}, {saved[0], y});
  } else {
    Launch({saved[0], y}, {}, [&] {
      ForRows(target.rows, target.columns,
              [&](Range own) { kernels::Convolve(rows, own, target); });
    });
  }
  return Differentiable("CausalConvolution", {x, weight}, {y}, saved, ConvolutionBackward)[0];
}

}  // namespace tessera::ops
