// Runs a model's stages over global batches, through the pipeline and the data-parallel engine.
//
// Each loss term is divided once, by its count over the whole batch. After that every reduction is
// a plain sum, so it does not matter how the samples fall among ranks and micro-batches.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "models/model.h"
#include "parallel/group.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data/loader.h"
#include "trainer/data_parallel/engine.h"
#include "trainer/job/stage_plan.h"

namespace tessera {

// The losses of a batch or of an evaluation. A term whose count is 0 in those samples is absent.
struct Losses {
  double total = 0;  // What training minimizes.
  // The total without auxiliary terms. Unset if no primary term is present.
  std::optional<double> primary;
  std::map<std::string, double> terms;  // Each term's mean, before its weight is applied.
  Pictures pictures;                    // Of an evaluation's first sample, on the first rank.
};

// Whether a term is what the model is trained for, rather than a statistic or an auxiliary loss.
inline bool IsPrimary(const LossTerm& term) { return term.weight != 0 && !term.is_auxiliary; }

// The methods are collectives, and return the same result on every rank.
class Runner {
 public:
  // Moves the model to the world's device. `plan` must have been created for this model. By default
  // it is the plan of default StageOptions.
  Runner(std::shared_ptr<Model> model, World& world, const Layout& layout,
         const DataParallelOptions& options, std::optional<StagePlan> plan = {});

  const Model& model() const { return *model_; }
  const StagePlan& plan() const { return plan_; }
  const Partition& partition() const { return plan_.partition; }
  const DataParallelEngine& engine() const { return engine_; }
  const Group& data_group() const { return data_; }

  // This rank's share of one global batch.
  struct Inputs {
    std::vector<MicroBatch> batches;
    // Both are [terms], on the device. A term's count is over the global batch, and its factor is
    // its weight divided by that count.
    at::Tensor factors;
    at::Tensor counts;
  };
  Inputs Prepare(std::vector<MicroBatch> batches) const;

  // Accumulates the gradients of one global batch into the parameters. Returns [2 * terms], in
  // float64 on the device: the terms' means, and then their counts. It synchronizes with the device
  // only if the model does.
  at::Tensor Backpropagate(const Inputs& inputs);

  // From now on, each sample's gradient is clipped before the samples' are summed. That gradient is
  // the sample's share of the step's, times the number of samples. A micro-batch must then have at
  // most one sample, and the layout must suit DataParallelEngine::ClipAndSetAside.
  void ClipEachSample(double max_norm, Kernels kernels) { clipping_ = {max_norm, kernels}; }

  // The peak memory that forward passes held for their backward passes in the last Backpropagate.
  int64_t activation_bytes() const { return activation_bytes_; }

  // The index, in the global batch, of the first sample of the micro-batch that is running or being
  // recomputed.
  int64_t first_running_sample() const { return *first_running_sample_; }

  // Computes the losses over all samples of the loader's source, with no dropout. Before each batch
  // it calls `should_cancel`, if set, and returns kCancelled if that returns true. `should_cancel`
  // must return the same on all ranks. `complete`, if set, adds to each batch what its loss needs.
  absl::StatusOr<Losses> Evaluate(
      Loader& loader, const std::function<bool()>& should_cancel = nullptr,
      const std::function<absl::Status(std::vector<MicroBatch>&)>& complete = nullptr);

  // Runs the micro-batches with no dropout and no gradients, and returns each one's prediction. On
  // all but the last pipeline stage, those are undefined.
  Tensors Predict(const std::vector<MicroBatch>& batches);

  // Losses::total, from the result of Backpropagate, as a scalar on the device. Not a collective.
  at::Tensor TotalOf(const at::Tensor& means) const;

  // Converts the result of Backpropagate, once copied to the CPU, to Losses. Not a collective.
  Losses Interpret(const at::Tensor& means) const;

 private:
  using Tallies = std::map<size_t, at::Tensor>;  // By the stage's index in the plan.

  at::Tensor Count(const std::vector<MicroBatch>& batches, bool validates) const;
  void MoveToDevice(MicroBatch& batch) const;
  void Recycle(MicroBatch& batch, Tensors& activations) const;
  at::Tensor Forward(int chunk, MicroBatch batch, DataParallelEngine::Pass pass,
                     Tensors& activations, Tallies* tallies, Pictures* pictures = nullptr,
                     at::Tensor* prediction = nullptr) const;
  void UpdateBuffers(const Tallies& tallies) const;
  double CountSamples(const std::vector<MicroBatch>& batches) const;
  at::Tensor Factors(const at::Tensor& counts) const;
  at::Tensor Means(const at::Tensor& own_sums, const at::Tensor& counts) const;

  std::shared_ptr<Model> model_;
  StagePlan plan_;
  // For each of this rank's FSDP units, its stage's index in the plan.
  std::vector<size_t> stages_;
  std::vector<LossTerm> terms_;
  Group data_;  // This rank, and the ranks that do the same work on other samples.
  DataParallelEngine engine_;
  std::optional<std::pair<double, Kernels>> clipping_;
  int64_t activation_bytes_ = 0;
  std::shared_ptr<int64_t> first_running_sample_ = std::make_shared<int64_t>();
};

}  // namespace tessera
