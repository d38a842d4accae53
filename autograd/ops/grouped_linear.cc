// All experts' linear layers as one grouped matmul, whose sizes the host need not know.
#include <ATen/ATen.h>

#include <algorithm>
#include <optional>

#include "autograd/differentiable.h"
#include "autograd/ops/adjacent.h"
#include "autograd/ops/experts.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/gradient_sums.h"
#include "autograd/ops/kernel_args.h"
#include "autograd/replay.h"

namespace tessera::ops {
namespace {

// `ends` cuts the rows of `a` if `b` has three dims, and otherwise the dim that is summed over.
at::Tensor GroupedMm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends) {
  const std::vector<int64_t> shape = b.dim() == 3 ? std::vector{a.size(0), b.size(2)}
                                                  : std::vector{ends.numel(), a.size(0), b.size(1)};
  if (a.numel() == 0) return at::zeros(shape, a.options());
  return at::_grouped_mm(a, b, ends);
}

// Distributes the gradient `all` [experts, out, in] to the weights, in one pass if their gradient
// buffers are evenly spaced.
Tensors WeightGradients(const Backward& in, const at::Tensor& all, at::IntArrayRef widths) {
  const size_t count = in.wanted.size() - 1;
  Tensors places(count);
  std::vector<bool> adds(count);
  for (size_t i = 0; i < count; ++i) {
    if (!in.wanted[1 + i]) continue;
    if (const std::optional<GradientSink::Place> place = in.PlaceFor(1 + i)) {
      places[i] = place->tensor;
      adds[i] = place->adds;
    }
  }
  Tensors gradients(count);
  const at::Tensor target = std::ranges::all_of(places, &at::Tensor::defined)
                                ? StackedInGroups(places, widths.size())
                                : at::Tensor();
  if (target.defined() && std::count(adds.begin(), adds.end(), !adds[0]) == 0) {
    Accumulate(all, {}, target, adds[0], Kernels::kFast);
    return gradients;
  }
  for (size_t i = 0; const at::Tensor& expert : all.unbind()) {
    for (const at::Tensor& part : expert.split_with_sizes(widths)) {
      if (places[i].defined()) {
        Accumulate(part, {}, places[i], adds[i], Kernels::kFast);
      } else if (in.wanted[1 + i]) {
        gradients[i] = part;
      }
      ++i;
    }
  }
  return gradients;
}

// `in.saved` holds the input, the stacked weights and the end offsets.
Tensors GroupedBackward(const Backward& in) {
  std::vector<int64_t> widths;
  widths.reserve(in.grads.size());
  for (const at::Tensor& grad : in.grads) widths.push_back(grad.size(1));
  const at::Tensor joined = SideBySide(in.grads);
  const at::Tensor dy = joined.defined() ? Dense(joined) : at::cat(in.grads, 1);
  const at::Tensor& ends = in.saved[2];
  const bool trains = std::find(in.wanted.begin() + 1, in.wanted.end(), true) != in.wanted.end();
  const auto of_weights = [=, x = in.saved[0]](const Backward& sinks) {
    const at::Tensor all = GroupedMm(dy.t(), x, ends);
    // At this compute capability, libtorch gives an empty group a gradient that is not 0.
    if (CapabilityOf(all.device()) == 100) {
      all.masked_fill_(ends.eq(at::constant_pad_nd(ends, {1, -1})).view({-1, 1, 1}), 0);
    }
    return WeightGradients(sinks, all, widths);
  };
  const size_t count = in.wanted.size() - 1;
  const Tensors dweights = trains ? in.NowOrLater(1, count, of_weights) : Tensors(count);
  return Joined({in.wanted[0] ? GroupedMm(dy, in.saved[1], ends) : at::Tensor()}, dweights);
}

}  // namespace

bool CanGroup(const Tensors& weights, size_t parts, Kernels kernels) {
  constexpr size_t kMaxGroups = 1023;
  if (weights.empty() || weights.size() / parts > kMaxGroups ||
      Choose(Op::kGroupedMatmul, kernels, weights[0]) == Form::kReference) {
    return false;
  }
  const at::Tensor all = StackedInGroups(weights, parts);
  return all.defined() &&
         (all.storage_offset() | all.stride(0) | all.size(1)) % gpu::kPackSize == 0;
}

Tensors GroupedLinears(const at::Tensor& x, const Tensors& weights, size_t parts,
                       const at::Tensor& ends) {
  const at::Tensor all = StackedInGroups(weights, parts);
  TORCH_CHECK(
      all.defined() && x.dim() == 2 && x.size(1) == all.size(2) && ends.numel() == all.size(0),
      "These experts' weights cannot be grouped for an input of shape ", x.sizes());
  CheckDevices({x, all, ends});
  std::vector<int64_t> widths;
  widths.reserve(parts);
  for (size_t i = 0; i < parts; ++i) widths.push_back(weights[i].size(0));
  const at::Tensor rows = Dense(x);
  const at::Tensor y = Replay::Costly([&] { return GroupedMm(rows, all.mT(), ends); });
  return Differentiable("GroupedLinear", Joined({x}, weights), y.split_with_sizes(widths, 1),
                        {rows, all, ends}, GroupedBackward);
}

}  // namespace tessera::ops
