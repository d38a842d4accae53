// Makes several jobs send each token of a step to the same experts.
//
// Where two experts nearly tie, rounding decides between them, and the gradients then differ by far
// more than rounding. So a job on one rank takes the step first, and the others repeat its choices.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

#include "parallel/group.h"
#include "trainer/job/runner.h"

namespace tessera {

class SharedRouting {
 public:
  // Hooks into the MoE layers of the runner's model. Neither this object nor the runner may move
  // afterwards.
  void Attach(const Runner& runner);

  // Clear starts a step. The routing choices are recorded from then until Share, a collective, and
  // are replayed after it.
  void Clear();
  void Share(const Group& everyone);

 private:
  at::Tensor Route(const std::string& layer, const at::Tensor& own, int64_t first_sample,
                   int64_t first_position);

  bool is_recording_ = true;
  // By layer, and then by the first sample of a micro-batch.
  std::map<std::string, std::map<int64_t, at::Tensor>> recorded_;
  std::map<std::string, at::Tensor> shared_;  // By layer: [global batch, sequence, k].
};

}  // namespace tessera
