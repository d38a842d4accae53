// One config, running on one set of ranks: its model, data and optimizer.
//
//   TESSERA_ASSIGN_OR_RETURN(const Job::Step step, job.Backpropagate());
//   job.Update();
//   TESSERA_ASSIGN_OR_RETURN(const Job::Result result, job.Read(step));
//
// Unless steps may be skipped, only Read waits for a GPU, so a loop that reads a step late keeps it
// busy. Create, Backpropagate, RollBack, Validate, Probe and State are collectives. All ranks get
// the same results and errors.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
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
#include "trainer/job/runner.h"
#include "trainer/job/settings.h"
#include "trainer/job/step_graph.h"
#include "trainer/optimizer/sharded_optimizer.h"
#include "trainer/registry.h"

namespace tessera {

class Job {
 public:
  enum class Purpose : uint8_t { kTrain, kEvaluate };

  struct Step {
    int64_t number;
    int64_t samples_seen;  // With this step's.
    CopyToHost readings;   // What Runner gives of the loss terms, and then the gradient norm.
    bool skipped = false;
  };

  struct Result {
    Losses losses;
    double grad_norm = 0;  // Before clipping.
  };

  // Of the memory that this rank holds just now.
  struct StateBytes {
    int64_t parameters = 0;
    int64_t gradients = 0;
    int64_t optimizer = 0;
    int64_t activations = 0;  // As Runner has them.
  };

  // All that a step changes even if it leaves the weights and the optimizer's moments be.
  struct Snapshot {
    int64_t steps_done;
    int64_t position;
    int64_t skipped_in_a_row;
    int64_t optimizer_steps;
    std::vector<at::Tensor> buffers;
  };

  static absl::StatusOr<Job> Create(const config::Config& config, const Registry& registry,
                                    World& world, Purpose purpose = Purpose::kTrain,
                                    const InitialState& initial = {});

  // Computes the gradients of the next step. An error is about its data, and changes nothing.
  absl::StatusOr<Step> Backpropagate();
  // Completes that step. It changes no state if the step is skipped, and no weight from the first
  // loss or gradient on that is neither finite nor skipped.
  void Update();
  // It is an error if that step was neither finite nor skipped.
  absl::StatusOr<Result> Read(const Step& step) const;

  // Going back to a snapshot undoes the steps since, if none of them has updated the weights.
  Snapshot TakeSnapshot() const;
  void RollBack(const Snapshot& snapshot);

  // As Runner::Evaluate, over the validation data. The error is kAborted if the loss is not finite.
  absl::StatusOr<Losses> Validate(const std::function<bool()>& gives_up = nullptr);

  // What forward and backward now give on the training batch at `position`, finite or not.
  // It changes nothing.
  absl::StatusOr<Result> Probe(int64_t position);

  // The weights, buffers and optimizer state.
  Shards State() const;

  int64_t steps_done() const { return steps_done_; }
  int64_t last_step() const { return settings_.schedule.last_step; }
  int64_t position() const { return position_; }  // The samples trained on so far.
  int64_t skipped_in_a_row() const { return skipped_in_a_row_; }
  const BatchSource& source() const { return train_->source(); }
  int64_t tokens_per_step() const {
    return settings_.batch.global_size * source().tokens_per_sample();
  }
  std::optional<double> FlopsPerStep() const { return flops_per_step_; }
  // Each is null if the job has no such data.
  const Loader* training() const { return train_.get(); }
  const Loader* validation() const { return validation_.get(); }
  // Where its weights came from. Empty if they are new.
  const std::string& weights_source() const { return weights_source_; }
  const Settings& settings() const { return settings_; }
  const Layout& layout() const { return layout_; }
  const Facts& kernels() const { return kernels_; }  // On a GPU, those that are in use.
  StepGraph& graph() { return graph_; }
  const Runner& runner() const { return runner_; }
  const DataParallelEngine& engine() const { return runner_.engine(); }
  StateBytes MeasureState() const;

  int64_t CountParameters() const;  // Of the whole model.

  // Such as "4 ranks as FSDP 2, tensor 2 with sequence parallelism".
  std::string DescribeLayout() const;
  // What each source says of itself, by its role.
  std::map<std::string, std::string> DataIdentities() const;

 private:
  struct Parts;
  Job(Parts parts, World& world);

  absl::Status Restore(const InitialState& initial, const Group& everyone);
  std::vector<at::Tensor> CopyBuffers() const;
  void RestoreBuffers(const std::vector<at::Tensor>& copies) const;

  Settings settings_;
  Layout layout_;
  std::unique_ptr<Loader> train_;
  std::unique_ptr<Loader> validation_;
  Runner runner_;
  std::vector<Parameter> parameters_;
  ShardedOptimizer optimizer_;
  std::optional<double> flops_per_step_;
  Facts kernels_;
  bool may_capture_;
  StepGraph graph_;
  int64_t random_stream_;  // Ranks that do the same work on the same samples share one.
  at::Tensor grad_norm_;
  at::Tensor diverged_;  // Both are scalars on the device.
  int64_t skipped_in_a_row_ = 0;
  int64_t steps_done_ = 0;
  int64_t position_ = 0;
  std::string weights_source_;
};

}  // namespace tessera
