#include "trainer/pipeline/executor.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>
#include <utility>

#include "base/phase.h"
#include "trainer/pipeline/link.h"

namespace tessera {
namespace {

bool NeedsGradient(const at::Tensor& x) { return x.defined() && x.requires_grad(); }

// One micro-batch in one chunk, from the arrival of its inputs until their gradients leave.
struct Visit {
  void Forward(const Action& action, const ChunkForward& forward, Link& link, bool is_last) {
    inputs = link.Wait(std::exchange(arrival, {}));
    output = forward(action.chunk, action.micro_batch, inputs);
    if (is_last) output.activations.clear();
  }

  Tensors AllocateGradientBuffers() const {
    Tensors buffers;
    for (const at::Tensor& x : output.activations) {
      if (NeedsGradient(x)) buffers.push_back(at::empty(x.sizes(), x.options()));
    }
    return buffers;
  }

  void Backward(Link& link) {
    Tensors gradients = link.Wait(std::exchange(arrival, {}));
    Tensors roots = std::exchange(output.activations, {});
    const at::Tensor loss = std::exchange(output.loss, {});
    std::erase_if(roots, std::not_fn(NeedsGradient));
    if (NeedsGradient(loss)) {
      roots.push_back(loss);
      gradients.push_back(at::ones_like(loss));
    }
    if (!roots.empty()) torch::autograd::backward(roots, gradients);
  }

  Tensors InputGradients() const {
    Tensors gradients;
    for (const at::Tensor& x : inputs) {
      if (NeedsGradient(x)) gradients.push_back(x.grad().defined() ? x.grad() : at::zeros_like(x));
    }
    return gradients;
  }

  Link::Arrival arrival;  // Of the inputs, and later of the outputs' gradients.
  Tensors inputs;
  ChunkOutput output;
};

}  // namespace

void RunSchedule(const PipelineSchedule& schedule, const Group& pipeline, at::Device device,
                 const ChunkForward& forward) {
  TORCH_CHECK(std::ssize(schedule.actions) == pipeline.size(), "The schedule is for ",
              schedule.actions.size(), " ranks, and not ", pipeline.size());
  const int next = (pipeline.rank() + 1) % pipeline.size();
  const int previous = (pipeline.rank() + pipeline.size() - 1) % pipeline.size();
  Link link(pipeline, device);
  std::map<std::pair<int, int>, Visit> visits;
  for (const Action& action : schedule.actions[pipeline.rank()]) {
    const Phase phase(action.Describe());
    const auto place = visits.try_emplace({action.chunk, action.micro_batch}).first;
    Visit& visit = place->second;
    const bool is_last = action.chunk + 1 == schedule.chunks;
    bool is_over = false;
    switch (action.kind) {
      case Action::kReceiveInputs:
        visit.arrival = link.ReceiveDescribed(previous);
        break;
      case Action::kForward:
        visit.Forward(action, forward, link, is_last);
        is_over = is_last && !at::GradMode::is_enabled();
        break;
      case Action::kSendOutputs:
        link.SendDescribed(visit.output.activations, next);
        is_over = !at::GradMode::is_enabled();
        break;
      case Action::kReceiveGradients:
        visit.arrival = link.Receive(visit.AllocateGradientBuffers(), next);
        break;
      case Action::kBackward:
        visit.Backward(link);
        is_over = action.chunk == 0 && !visit.output.weights;
        break;
      case Action::kWeights:
        visit.output.weights();
        is_over = true;
        break;
      case Action::kSendGradients:
        link.Send(visit.InputGradients(), previous);
        visit.inputs.clear();
        is_over = !visit.output.weights;
        break;
    }
    if (is_over) visits.erase(place);
  }
  link.WaitForAll();
}

}  // namespace tessera
