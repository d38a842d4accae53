// All that the trainer knows of a model: stages over lists of tensors, and the loss terms they
// emit.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autograd/ops/ops.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

// Named tensors whose dim 0 is the sample. There may be no samples.
using Batch = std::map<std::string, at::Tensor>;

// How a rank computes its part of a model. None of it changes the result.
struct ModelLayout {
  Group tensor;
  bool sequence_parallel = true;  // Whether `tensor` splits activations between its layers.
  Kernels kernels = Kernels::kFast;
};

// One micro-batch, and its place in the run. All ranks of the tensor group have the same.
struct MicroBatch {
  Batch tensors;
  int64_t first_sample = 0;  // Within the step's global batch.
  uint64_t seed = 0;
  uint64_t step = 0;

  // Dropout of a tensor whose dim 0 is this micro-batch's samples. The mask depends on `site`, the
  // step and the place in the global batch, and on nothing about the layout.
  at::Tensor Dropout(const at::Tensor& x, const Sharding& sharding, double probability,
                     const std::string& site) const;
};

// The step's loss adds up weight * sum / count over the terms, where sum and count cover the whole
// global batch.
struct LossTerm {
  std::string name;
  double weight = 1;
  std::function<int64_t(const Batch&)> count;  // Gets the batch before it leaves the CPU.
};

// The unit of sharding: its parameters are whole while it runs, and it may use no others.
struct Stage {
  struct Output {
    std::vector<at::Tensor> activations;
    // Scalars by the name of their term, the same on all ranks of the tensor group.
    std::map<std::string, at::Tensor> loss_sums;
  };

  std::string name;
  std::vector<at::Tensor> parameters;
  // Gets the activations of the stage before it, and none if it is the first.
  std::function<Output(const std::vector<at::Tensor>&, const MicroBatch&)> run;
};

class Model : public ShardedModule {
 public:
  // They may refer to the model, which outlives them.
  virtual std::vector<Stage> Stages() = 0;
  virtual std::vector<LossTerm> LossTerms() const = 0;

  // For a model that reads tokens, so that the data can be checked before the first step.
  virtual std::optional<int64_t> vocab_size() const { return std::nullopt; }

  // The matrix products of forward and backward for a sample of so many tokens, over all ranks.
  virtual std::optional<double> FlopsPerSample(int64_t /*tokens*/) const { return std::nullopt; }
};

}  // namespace tessera
