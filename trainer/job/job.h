// One config, running on one set of ranks: its model, data and optimizer. A training step is:
//
//   TESSERA_ASSIGN_OR_RETURN(const Job::Step step, job.Backpropagate());
//   job.Update();
//   TESSERA_ASSIGN_OR_RETURN(const Job::Result result, job.Read(step));
//
// Unless `max_skipped_steps` is above 0, only Read synchronizes with a GPU, so a loop that reads
// each result one step late keeps the GPU busy. Create, Backpropagate, RollBack, Validate, Probe
// and State are collectives. All ranks get the same results and errors.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/format.h"
#include "configs/config.pb.h"
#include "parallel/layout.h"
#include "parallel/transfer.h"
#include "parallel/world.h"
#include "trainer/data/loader.h"
#include "trainer/job/initial_state.h"
#include "trainer/job/optimizer_choice.h"
#include "trainer/job/reference_margins.h"
#include "trainer/job/run_phase.h"
#include "trainer/job/runner.h"
#include "trainer/job/settings.h"
#include "trainer/job/step_graph.h"
#include "trainer/job/validation.h"
#include "trainer/optimizer/sharded_optimizer.h"
#include "trainer/registry.h"

namespace tessera {

class Job {
 public:
  enum class Purpose : uint8_t {
    kTrain,
    kEvaluate,
    kInfer,  // For generate and predict, which open none of the config's data.
  };

  struct Step {
    int64_t number;
    Range positions;  // Of its samples.
    int64_t tokens;   // Without padding.
    double learning_rate;
    // The result of Runner::Backpropagate, the gradient norm, and 1 for a spike or else 0.
    CopyToHost readings;
    bool skipped = false;  // For not being finite.
  };

  struct Result {
    Losses losses;
    double grad_norm = 0;   // Before clipping.
    bool is_spike = false;  // If so, the step has changed nothing.
  };

  // The memory that this rank holds at the moment, in bytes.
  struct StateBytes {
    int64_t parameters = 0;
    int64_t gradients = 0;
    int64_t optimizer = 0;
    int64_t activations = 0;  // See Runner::activation_bytes.
  };

  // The state that a step changes even if it does not update the weights or the optimizer's
  // moments.
  struct Snapshot {
    int64_t steps_done;
    int64_t position;
    int64_t skipped_in_a_row;
    int64_t optimizer_steps;
    std::vector<at::Tensor> buffers;
    std::optional<SpikeDetector> spikes;
  };

  static absl::StatusOr<Job> Create(const config::Config& config, const Registry& registry,
                                    World& world, Purpose purpose = Purpose::kTrain,
                                    const InitialState& initial = {});

  // Runs the next step's forward and backward. An error is about the step's data, and leaves the
  // job unchanged.
  absl::StatusOr<Step> Backpropagate();
  // Completes that step with the optimizer's update, unless the step is skipped. Once a loss or
  // gradient is not finite and its step is not skipped, neither that update nor any later one
  // changes a weight.
  void Update();
  // Waits for the step's losses and gradient norm. Returns kAborted if they are not finite and the
  // step was not skipped.
  absl::StatusOr<Result> Read(const Step& step) const;

  // RollBack undoes the steps since the snapshot, provided that none of them has updated the
  // weights.
  Snapshot TakeSnapshot() const;
  void RollBack(const Snapshot& snapshot);

  // As Validation::Run. The error is kAborted if the validation loss is not finite.
  absl::StatusOr<Validation::Result> Validate(const std::function<bool()>& should_cancel = nullptr);

  // While the result lives, the model has the moving average of its weights, if the job keeps one.
  [[nodiscard]] std::shared_ptr<void> UseAverage() const;

  // The losses and gradient norm of the current weights on the training samples at `positions`,
  // finite or not. It leaves the job unchanged.
  absl::StatusOr<Result> Probe(Range positions);

  // This rank's shards of the weights, buffers and optimizer state, for checkpoints.
  Shards State() const;
  // The part of State that checkpoints store: all but the frozen tensors of a base that is left
  // out.
  Shards SavedState() const;
  // For checkpoints: DPO's reference margins, if they were computed once. Otherwise empty.
  std::string SavedReference() const { return reference_ ? reference_->ToBytes() : ""; }

  int64_t steps_done() const { return steps_done_; }
  int64_t last_step() const { return schedule_.last_step(); }
  int64_t position() const { return position_; }  // The samples trained on so far.
  int64_t skipped_in_a_row() const { return skipped_in_a_row_; }
  const BatchSource& source() const { return train_->source(); }
  // The tokens, with padding, and the passes over the current data, once the run is at `position`.
  int64_t TokensAt(int64_t position) const { return phase_.TokensAt(position, source()); }
  double EpochsAt(int64_t position) const;
  const RunPhase& phase() const { return phase_; }
  std::optional<double> flops_per_token() const { return flops_per_token_; }
  const Loader* training() const { return train_.get(); }  // Null if the job does not train.
  const Validation& validation() const { return validation_; }
  // Where the weights were loaded from. Empty if they were initialized from the seed.
  const std::string& weights_source() const { return weights_source_; }
  const Settings& settings() const { return settings_; }
  const Layout& layout() const { return layout_; }
  const Facts& kernels() const { return kernels_; }  // On a GPU, the kernels that are in use.
  StepGraph& graph() { return graph_; }
  Runner& runner() { return runner_; }
  const Runner& runner() const { return runner_; }
  const DataParallelEngine& engine() const { return runner_.engine(); }
  StateBytes MeasureState() const;

  int64_t CountParameters(bool only_trainable = false) const;  // Of the whole model.

  // Such as "4 ranks as FSDP 2, tensor 2 with sequence parallelism".
  std::string DescribeLayout() const;
  // The Identity of the training and validation sources, which all ranks must agree on.
  std::map<std::string, std::string> DataIdentities() const;

 private:
  struct Parts;
  Job(Parts parts, World& world, const SideFiles& side_files);

  absl::Status Restore(const InitialState& initial, const Group& everyone);
  absl::Status SetUpReference(const InitialState& initial, World& world);
  absl::Status Complete(std::vector<MicroBatch>& batches);
  ShardedOptimizer MakeOptimizer(const OptimizerChoice& optimizers) const;
  Range BatchAt(int64_t steps_done, int64_t position) const;
  int64_t CountTokens(const std::vector<MicroBatch>& batches, Range positions) const;
  std::vector<at::Tensor> CopyBuffers() const;
  void RestoreBuffers(const std::vector<at::Tensor>& copies) const;

  Settings settings_;
  Layout layout_;
  std::unique_ptr<Loader> train_;
  Validation validation_;
  RunPhase phase_;
  TrainingSchedule schedule_;
  Runner runner_;
  std::vector<Parameter> parameters_;
  ShardedOptimizer optimizer_;
  std::optional<SpikeDetector> spikes_;
  std::optional<double> flops_per_token_;
  Facts kernels_;
  bool may_capture_;
  StepGraph graph_;
  // Seeds libtorch's generator. Ranks that do the same work on the same samples have the same
  // value.
  int64_t random_stream_;
  // These are scalars on the device. The first two are of the step that Update has to complete.
  at::Tensor grad_norm_;
  at::Tensor skips_update_;
  at::Tensor diverged_;
  int64_t skipped_in_a_row_ = 0;
  int64_t steps_done_ = 0;
  int64_t position_ = 0;
  std::string weights_source_;
  std::set<std::string> left_out_;  // Of checkpoints.
  std::optional<ReferenceMargins> reference_;
};

}  // namespace tessera
