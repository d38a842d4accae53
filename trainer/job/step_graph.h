// Runs a step's forward and backward as one CUDA graph, which spares the host thousands of
// launches.
//
// The first two steps run eagerly. The third does too, and is then replayed from a graph that was
// captured with the second's inputs, so a value that the capture has frozen shows as a difference.
// If the two agree the graph takes over, and otherwise all steps stay eager.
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
  // Leaves the gradients with the parameters, and gives a float64 vector that begins with the loss
  // terms' means.
  using Compute = std::function<at::Tensor(const Runner::Inputs&)>;

  // For a job of one rank on a GPU. The parameters must have no gradients.
  at::Tensor Run(const Runner::Inputs& inputs, const DataParallelEngine& engine,
                 const Compute& compute);

  bool is_replaying() const { return replay_ != nullptr; }
  // Once, a sentence on what the third step has decided.
  std::string TakeNews() { return std::exchange(news_, {}); }

 private:
  absl::Status Capture(const Runner::Inputs& inputs, const DataParallelEngine& engine,
                       const Compute& compute);
  at::Tensor Replay(const Runner::Inputs& inputs, const DataParallelEngine& engine) const;

  int64_t steps_ = 0;
  std::string news_;
  // The graph reads and writes these very tensors.
  Runner::Inputs inputs_;
  at::Tensor readings_;
  std::vector<std::pair<at::Tensor, at::Tensor>> gradients_;  // Each with its parameter.
  std::function<void()> replay_;
};

}  // namespace tessera
