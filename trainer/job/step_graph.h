// Runs a step's forward and backward as one CUDA graph, which saves the host thousands of kernel
// launches.
//
// The first two steps run eagerly. The third does too, and is then replayed from a graph that was
// captured with the second step's inputs, so that any value wrongly baked into the graph shows as a
// difference. If the eager step and the replay agree, later steps use the graph. Otherwise all
// steps stay eager.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "trainer/job/runner.h"

namespace tessera {

class StepGraph {
 public:
  // Runs forward and backward. It leaves the gradients in the parameters, and returns a float64
  // vector that begins with the loss terms' means.
  using Compute = std::function<at::Tensor(const Runner::Inputs&)>;

  // Runs one step, through `compute` or the graph, and returns that vector. The job must have one
  // rank, on a GPU, and the parameters must have no gradients.
  at::Tensor Run(const Runner::Inputs& inputs, const DataParallelEngine& engine,
                 const Compute& compute);

  bool is_replaying() const { return replay_ != nullptr; }
  // After the third step, returns a message on whether the graph is used. It does so only once, and
  // otherwise returns an empty string.
  std::string TakeMessage() { return std::exchange(news_, {}); }

 private:
  absl::Status Capture(const Runner::Inputs& inputs, const DataParallelEngine& engine,
                       const Compute& compute);
  at::Tensor Replay(const Runner::Inputs& inputs, const DataParallelEngine& engine) const;

  int64_t steps_ = 0;
  std::string news_;
  // The graph's static inputs and outputs: every replay reads and writes these same tensors.
  Runner::Inputs inputs_;
  at::Tensor readings_;
  // Pairs of a parameter and its gradient.
  std::vector<std::pair<at::Tensor, at::Tensor>> gradients_;
  std::function<void()> replay_;
};

}  // namespace tessera
