#include "trainer/job/step_graph.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "autograd/ops/gpu.h"
#include "base/arena.h"
#include "base/catching.h"
#include "parallel/timeline.h"
#include "parallel/transfer.h"

namespace tessera {
namespace {

constexpr int64_t kEagerSteps = 2;
// A graph has a private memory pool, and validation or a traced step needs as much memory again. A
// step that uses more than this share is seldom bound by kernel launches.
constexpr double kMaxMemoryShare = 0.4;

// The input tensors of all micro-batches, with their step numbers, which a graph reads from the
// device.
Tensors TensorsOf(const Runner::Inputs& inputs) {
  Tensors all = {inputs.factors, inputs.counts};
  for (const MicroBatch& batch : inputs.batches) {
    all.push_back(batch.step_on_device.defined()
                      ? batch.step_on_device
                      : at::scalar_tensor(static_cast<int64_t>(batch.step), at::kLong));
    for (const auto& [name, tensor] : batch.tensors) all.push_back(tensor);
  }
  return all;
}

Runner::Inputs OnDevice(Runner::Inputs inputs, at::Device device) {
  for (MicroBatch& batch : inputs.batches) {
    batch.step_on_device =
        CopyToDevice(at::scalar_tensor(static_cast<int64_t>(batch.step), at::kLong), device);
    batch.on_host = batch.tensors;
    for (auto& [name, tensor] : batch.tensors) tensor = CopyToDevice(tensor, device);
  }
  return inputs;
}

bool HaveOneShape(const Runner::Inputs& a, const Runner::Inputs& b) {
  return std::ranges::equal(TensorsOf(a), TensorsOf(b),
                            [](const at::Tensor& x, const at::Tensor& y) {
                              return x.sizes() == y.sizes() && x.dtype() == y.dtype();
                            });
}

// The 2-norm of each parameter's gradient, on the host. Copies of the gradients might not fit.
at::Tensor GradientNorms(const DataParallelEngine& engine) {
  Tensors norms = {at::zeros({}, at::device(engine.device()).dtype(at::kDouble))};
  for (const Parameter& parameter : engine.parameters()) {
    const at::Tensor& gradient = parameter.tensor.grad();
    norms.push_back(gradient.defined() ? gradient.norm().to(at::kDouble) : norms[0]);
  }
  return at::stack(norms).cpu();
}

}  // namespace

at::Tensor StepGraph::Run(const Runner::Inputs& inputs, const DataParallelEngine& engine,
                          const Compute& compute) {
  // A traced step runs eagerly, so that its timeline shows the step's parts.
  if (steps_ >= kEagerSteps && (Timeline::IsRecording() || !HaveOneShape(inputs, inputs_))) {
    return compute(inputs);
  }
  if (++steps_ == kEagerSteps) inputs_ = inputs;
  if (steps_ == kEagerSteps + 1) {
    const at::Device device = engine.device();
    const auto memory = static_cast<double>(ops::Gpu::Of(device)->MemoryBytes(device));
    if (static_cast<double>(PeakTensorBytes(device)) > kMaxMemoryShare * memory)
      return compute(inputs);
    const absl::Status captured = Capture(inputs, engine, compute);
    if (captured.ok()) {
      news_ = "The steps now run as a CUDA graph.";
      return readings_.clone();
    }
    *this = {};
    steps_ = kEagerSteps + 1;
    news_ = absl::StrCat("The steps run without a CUDA graph: ",
                         *absl::StrSplit(captured.message(), '\n').begin());
    engine.DropGradients();
  }
  return replay_ ? Replay(inputs, engine).clone() : compute(inputs);
}

absl::Status StepGraph::Capture(const Runner::Inputs& inputs, const DataParallelEngine& engine,
                                const Compute& compute) {
  const at::Tensor eager = compute(inputs).cpu();
  const at::Tensor eager_norms = GradientNorms(engine);
  engine.DropGradients();
  inputs_ = OnDevice(inputs_, engine.device());
  return Catching([&] {
    const NoCopiesToHost no_waits;
    replay_ = ops::Gpu::Of(engine.device())
                  ->Capture([&] { readings_ = compute(inputs_); }, engine.device());
    for (const Parameter& parameter : engine.parameters()) {
      gradients_.emplace_back(parameter.tensor, parameter.tensor.grad());
    }
    const at::Tensor replayed = Replay(inputs, engine).cpu();
    // Forward is deterministic. Attention's backward sums in no fixed order, so the gradients need
    // a looser tolerance.
    const int64_t terms = inputs.counts.numel();
    const double noise = 1e-4 * eager_norms.norm().item<double>();
    if (!at::allclose(replayed.narrow(0, 0, terms), eager.narrow(0, 0, terms), 1e-6, 0)) {
      return absl::InternalError("its first replay gave another loss than the eager step.");
    }
    if (!at::allclose(GradientNorms(engine), eager_norms, 1e-2, noise)) {
      return absl::InternalError("its first replay gave other gradients than the eager step.");
    }
    return absl::OkStatus();
  });
}

at::Tensor StepGraph::Replay(const Runner::Inputs& inputs, const DataParallelEngine& engine) const {
  const Tensors targets = TensorsOf(inputs_);
  for (size_t i = 0; const at::Tensor& source : TensorsOf(inputs)) {
    targets[i++].copy_(CopyToDevice(source, engine.device()));
  }
  // Refreshes the compute-dtype weights, in case something other than the optimizer has changed the
  // master weights.
  engine.UpdateWeights([] {});
  replay_();
  for (const auto& [parameter, gradient] : gradients_) parameter.mutable_grad() = gradient;
  return readings_;
}

}  // namespace tessera
