#include "autograd/random.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "autograd/differentiable.h"
#include "autograd/ops/forms.h"
#include "autograd/ops/gpu.h"
#include "autograd/ops/parallel_for.h"
#include "autograd/philox_batch.h"
#include "autograd/random_request.h"

namespace tessera {
namespace {

at::Tensor Random(const RandomKey& key, philox::Distribution distribution, const Box& box,
                  Range elements, at::Device device) {
  TORCH_CHECK(0 <= elements.begin && elements.begin <= elements.end && elements.end <= box.Numel(),
              "A box of ", box.Numel(), " elements has none from ", elements.begin, " to ",
              elements.end);
  if (ops::Choose(ops::Op::kRandom, Kernels::kFast, {device, at::kFloat, 1}) ==
      ops::Form::kGpuKernel) {
    at::Tensor values = at::empty({elements.size()}, at::device(device).dtype(at::kFloat));
    if (elements.size() == 0) return values;
    const at::Tensor& step = key.step_on_device;
    ops::Launch(gpu::Draw{RequestFor(key, distribution, box, elements),
                          step.defined() ? step.data_ptr<int64_t>() : nullptr,
                          static_cast<float*>(values.data_ptr())},
                {values, step});
    return values;
  }
  if (device.is_meta()) return at::zeros({elements.size()}, at::device(device).dtype(at::kFloat));
  const uint64_t hash = HashOf(key);
  const at::Tensor result = at::empty({elements.size()}, at::kFloat);
  auto* const values = result.data_ptr<float>();
  ops::ParallelFor(elements.size(), /*grain=*/4096, [&](Range part) {
    float* next = values + part.begin;
    box.ForEachRun({elements.begin + part.begin, elements.begin + part.end}, [&](Range run) {
      std::array<float, philox::kBatch> batch{};
      for (int64_t first = run.begin - run.begin % philox::kLanes; first < run.end;
           first += philox::kBatch) {
        philox::DrawBatch(hash, key.step, first / philox::kLanes, distribution, batch.data());
        const Range wanted = ClipTo(run, {first, first + philox::kBatch});
        next = std::copy(batch.begin() + wanted.begin, batch.begin() + wanted.end, next);
      }
    });
  });
  return result.to(device);
}

}  // namespace

at::Tensor RandomUniform(const RandomKey& key, const Box& box, Range elements, at::Device device) {
  return Random(key, philox::Distribution::kUniform, box, elements, device);
}

at::Tensor RandomNormal(const RandomKey& key, const Box& box, Range elements, at::Device device) {
  return Random(key, philox::Distribution::kNormal, box, elements, device);
}

at::Tensor Dropout(const at::Tensor& x, double probability, const RandomKey& key, const Box& box) {
  TORCH_CHECK(probability >= 0 && probability < 1, "A dropout probability must be in [0, 1), not ",
              probability);
  TORCH_CHECK(x.sizes() == at::IntArrayRef(box.Shape()), "Dropout got a tensor of shape ",
              x.sizes(), " for a box of shape ", at::IntArrayRef(box.Shape()));
  if (probability == 0) return x;
  const at::Tensor dropped =
      RandomUniform(key, box, {0, box.Numel()}, x.device()).view(x.sizes()).lt(probability);
  const auto apply = [scale = 1 / (1 - probability)](const at::Tensor& values,
                                                     const at::Tensor& mask) {
    return (values * scale).masked_fill_(mask, 0);
  };
  return Differentiable(
      "Dropout", {x}, {apply(x.detach(), dropped)}, {dropped},
      [apply](const Backward& in) { return Tensors{apply(in.grads[0], in.saved[0])}; })[0];
}

}  // namespace tessera
