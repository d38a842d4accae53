// The interface between a model and the trainer. A model is a sequence of stages, each a function
// from a list of activations to the next, and the loss terms that the stages emit. For each
// micro-batch, the trainer in effect runs:
//
//   std::vector<at::Tensor> x;
//   for (const Stage& stage : model.Stages()) {
//     const Stage::Output output = stage.run(x, micro_batch);  // Also collects output.loss_sums.
//     x = output.activations;
//   }
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "autograd/axial.h"
#include "autograd/dispatch.h"
#include "autograd/ops/ops.h"
#include "autograd/random.h"
#include "autograd/ring_attention.h"
#include "models/kv_cache.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

// Named tensors whose dim 0 is the sample. There may be no samples.
using Batch = std::map<std::string, at::Tensor>;

using Pictures = std::map<std::string, at::Tensor>;  // By name.

// The process groups and kernels with which a rank computes its part of a model. None of them
// changes the result.
struct ModelLayout {
  Group tensor;
  bool sequence_parallel = true;  // Whether `tensor` also shards the activations between layers.
  Kernels kernels = Kernels::kFast;
  Axial axial;
  // Context parallelism: each rank works on its SplitRange of every sequence. The data-parallel
  // engine sums the ranks' gradients, and the model must sum their losses.
  Group context;
  // The tensor groups of these modules, if they differ from `tensor`. See Regrouping.
  std::optional<Group> o_proj;
  std::optional<Group> mlp;
  std::optional<Group> lm_head;
  ExpertGroups experts;
  // Set if attention uses a ring. Otherwise all of `context` trades the sequence for heads.
  std::optional<ContextGroups> ring;

  ContextGroups ForAttention() const { return ring.value_or(ContextGroups{context}); }
};

// One micro-batch, and its position in the run. All ranks of the tensor, axial, context and
// pipeline groups get the same micro-batch.
struct MicroBatch {
  Batch tensors;
  int64_t first_sample = 0;  // Within the step's global batch.
  uint64_t seed = 0;
  uint64_t step = 0;
  bool wants_pictures = false;  // True for the first micro-batch of a validation.
  int64_t most_samples = 0;     // The maximum over ranks of the size of this micro-batch.
  // The trainer sets these two. `on_host` holds the host copies of `tensors`. If the step may be
  // captured as a CUDA graph, `step_on_device` is `step` as an int64 scalar on the device.
  Batch on_host;
  at::Tensor step_on_device;
  // In generation, "tokens" is the only tensor, and continues the tokens in this cache. See
  // Model::generates.
  KvCache* cache = nullptr;
  bool wants_token_losses = false;  // See Model::generates.
  int64_t pass = 0;                 // These two are for recycling. See Model::max_recycles.
  bool is_last_pass = true;

  // Dropout, and its key and box, for a tensor whose dim 0 is this micro-batch's samples. The mask
  // depends on the seed, `site`, the step, the pass and the position in the global batch,
  // and never on the layout.
  RandomKey KeyFor(const std::string& site) const;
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
  // An auxiliary term, such as the experts' load-balancing loss, is left out of the validation
  // loss.
  bool is_auxiliary = false;
  bool only_in_validation = false;  // For a statistic that would slow training down.
};

// Changes to a model's own loss.
struct LossOptions {
  bool operator==(const LossOptions&) const = default;

  // If set, the loss is that of models/layers/dpo.h. For a micro-batch without the reference's
  // margins, the model's prediction is then its own margins.
  std::optional<double> dpo_beta;
  double z_loss_weight = 0;
  double router_z_loss_weight = 0;
};

// A piece of the model, and the unit of data-parallel sharding: its parameters are gathered while
// it runs, and it may use no others. A pipeline stage runs one or more of these.
struct Stage {
  struct Output {
    std::vector<at::Tensor> activations;
    // Scalars keyed by the name of their LossTerm, the same on all ranks that have this
    // micro-batch.
    std::map<std::string, at::Tensor> loss_sums;
    // Grayscale images, if the micro-batch wants them: [height, width], from 0 (black) to 1
    // (white).
    Pictures pictures;
    // For `update_buffers`. It has no gradient, and is the same on all ranks that have this
    // micro-batch.
    at::Tensor tally;
    // What the last stage returns in place of a loss, if the micro-batch asks for it. Its dim 0 is
    // the sample, and it is the same on all ranks that have this micro-batch.
    at::Tensor prediction;
  };

  std::string name;
  std::vector<at::Tensor> parameters;
  // Takes the previous stage's activations, which are empty for the first stage.
  std::function<Output(const std::vector<at::Tensor>&, const MicroBatch&)> run;
  bool is_block = false;            // One of the model's repeated layers.
  std::vector<at::Tensor> buffers;  // The buffers it uses. Only pipeline parallelism needs them.
  // Optional. It runs after a training step's last backward, and gets the float64 sum of the
  // stage's `tally` over the global batch, so that no layout changes what it does to the buffers.
  std::function<void(const at::Tensor&)> update_buffers;
};

class Model : public ShardedModule {
 public:
  // The stages may refer to the model, which must outlive them.
  virtual std::vector<Stage> Stages() = 0;
  virtual std::vector<LossTerm> LossTerms() const = 0;

  // The kind of data that the config's `data.files` must hold.
  enum class Input : uint8_t { kTokens, kAlignments };
  virtual Input input() const { return Input::kTokens; }

  // Whether the model supports context parallelism (ModelLayout::context).
  virtual bool splits_context() const { return false; }

  // Whether the model can generate text. For a micro-batch with a `cache`, its prediction is then
  // the logits of the next token, [batch, vocab_size], and for one that `wants_token_losses`, each
  // target's cross-entropy, [batch, sequence].
  virtual bool generates() const { return false; }

  // Recycling: up to this many passes over the stages, without gradients, come before the pass
  // that gives the loss. Each pass's last activations are the inputs of the next. A training step
  // draws their number uniformly from 0 on, and otherwise all of them run.
  virtual int64_t max_recycles() const { return 0; }

  // It is an error if the model has no such loss.
  virtual absl::Status SetLoss(const LossOptions& options);

  // Whether the stages may be captured as a CUDA graph for batches of these shapes. Their launches
  // must then depend on no host value that changes from step to step, such as `batch.step` or
  // `batch.on_host`, and they must not wait for the device.
  virtual bool IsCapturable(const Batch&) const { return false; }

  // For a model that reads tokens, so that the data can be checked before the first step.
  virtual std::optional<int64_t> vocab_size() const { return std::nullopt; }

  // The most tokens that a sample may have, if there is a limit.
  virtual std::optional<int64_t> max_length() const { return std::nullopt; }

  // The matmul FLOPs of forward and backward for one sample, summed over all ranks. The batch
  // supplies only shapes.
  virtual std::optional<double> FlopsPerSample(const Batch&) const { return std::nullopt; }
};

}  // namespace tessera
