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

#include "autograd/axial.h"
#include "autograd/dispatch.h"
#include "autograd/ops/ops.h"
#include "autograd/random.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

// Named tensors whose dim 0 is the sample. There may be no samples.
using Batch = std::map<std::string, at::Tensor>;

using Pictures = std::map<std::string, at::Tensor>;  // By name.

// How a rank computes its part of a model. None of it changes the result.
struct ModelLayout {
  Group tensor;
  bool sequence_parallel = true;  // Whether `tensor` splits activations between its layers.
  Kernels kernels = Kernels::kFast;
  Axial axial;
  // Each member works on its SplitRange of every sequence. The engine sums their gradients, and the
  // model their losses.
  Group context;
  // The tensor groups of these modules, where they are not `tensor`. See Regrouping.
  std::optional<Group> o_proj;
  std::optional<Group> mlp;
  std::optional<Group> lm_head;
  ExpertGroups experts;
};

// One micro-batch, and its place in the run. All ranks of the tensor, axial, context and pipeline
// groups have the same.
struct MicroBatch {
  Batch tensors;
  int64_t first_sample = 0;  // Within the step's global batch.
  uint64_t seed = 0;
  uint64_t step = 0;
  bool wants_pictures = false;  // As the first of a validation does.
  int64_t most_samples = 0;     // That any rank has in its micro-batch of this number.
  // The trainer sets these two. They are the same tensors before they left the host, and where the
  // step may be captured, `step` as an int64 scalar on the device.
  Batch on_host;
  at::Tensor step_on_device;

  // For dropout of a tensor whose dim 0 is this micro-batch's samples. The mask then depends on
  // `site`, the step and the place in the global batch, and on nothing about the layout.
  RandomKey KeyFor(const std::string& site) const { return {seed, site, step, step_on_device}; }
  Box BoxOf(const Sharding& sharding) const;
  at::Tensor Dropout(const at::Tensor& x, const Sharding& sharding, double probability,
                     const std::string& site) const;
};

// The step's loss adds up weight * sum / count over the terms, where sum and count cover the whole
// global batch. A term of weight 0 is a statistic for the metrics.
struct LossTerm {
  std::string name;
  double weight = 1;
  std::function<int64_t(const Batch&)> count;  // Gets the batch before it leaves the CPU.
  // It only shapes training, as the balancing of experts does, and is no part of validation's loss.
  bool is_auxiliary = false;
};

// The unit of sharding: its parameters are whole while it runs, and it may use no others.
struct Stage {
  struct Output {
    std::vector<at::Tensor> activations;
    // Scalars by the name of their term, the same on all ranks that have this micro-batch.
    std::map<std::string, at::Tensor> loss_sums;
    // If the micro-batch wants them: [height, width], from 0 for black to 1 for white.
    Pictures pictures;
  };

  std::string name;
  std::vector<at::Tensor> parameters;
  // Gets the activations of the stage before it, and none if it is the first.
  std::function<Output(const std::vector<at::Tensor>&, const MicroBatch&)> run;
  bool is_block = false;            // One of the model's repeated layers.
  std::vector<at::Tensor> buffers;  // Those that it uses. Only a pipeline needs to know.
};

class Model : public ShardedModule {
 public:
  // They may refer to the model, which outlives them.
  virtual std::vector<Stage> Stages() = 0;
  virtual std::vector<LossTerm> LossTerms() const = 0;

  // What `data.files` are to hold.
  enum class Input : uint8_t { kTokens, kAlignments };
  virtual Input input() const { return Input::kTokens; }

  // Whether it makes use of ModelLayout::context.
  virtual bool splits_context() const { return false; }

  // Whether its stages may be captured as a CUDA graph for batches of these shapes. Their launches
  // must then depend on nothing on the host that changes from step to step, such as `batch.step` or
  // `batch.on_host`, and they must not wait for the device.
  virtual bool IsCapturable(const Batch&) const { return false; }

  // For a model that reads tokens, so that the data can be checked before the first step.
  virtual std::optional<int64_t> vocab_size() const { return std::nullopt; }

  // The matrix products of forward and backward for one sample, over all ranks. The batch gives
  // only shapes.
  virtual std::optional<double> FlopsPerSample(const Batch&) const { return std::nullopt; }
};

}  // namespace tessera
