// One config, running on one set of ranks: its model, data and optimizer.
//
//   const Job::Gradients gradients = job.Backpropagate();
//   TESSERA_RETURN_IF_ERROR(job.Update(gradients));
//
// Create, Backpropagate and Validate are collectives. All ranks get the same results and errors.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "configs/config.pb.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/config/settings.h"
#include "trainer/data/batch_source.h"
#include "trainer/optimizer/adamw.h"
#include "trainer/registry.h"
#include "trainer/runner.h"

namespace tessera {

class Job {
 public:
  enum class Purpose : uint8_t { kTrain, kEvaluate };

  struct Gradients {
    Losses losses;
    double norm = 0;  // Before clipping.
  };

  // Of the memory that this rank holds just now.
  struct StateBytes {
    int64_t parameters = 0;
    int64_t gradients = 0;
    int64_t optimizer = 0;
  };

  static absl::StatusOr<Job> Create(const config::Config& config, const Registry& registry,
                                    World& world, Purpose purpose = Purpose::kTrain);

  // Computes the gradients of the next step.
  Gradients Backpropagate();
  // Completes that step. If the loss or a gradient is not finite it fails, and changes nothing.
  absl::Status Update(const Gradients& gradients);

  bool validates() const { return validation_ != nullptr; }
  Losses Validate() { return runner_.Evaluate(*validation_); }

  int64_t steps_done() const { return steps_done_; }
  int64_t tokens_per_step() const {
    return settings_.batch.global_size * train_->tokens_per_sample();
  }
  const Settings& settings() const { return settings_; }
  const Layout& layout() const { return layout_; }
  const DataParallelEngine& engine() const { return runner_.engine(); }
  StateBytes MeasureState() const;

  // Lines on the model and the data.
  std::string Describe() const;

 private:
  struct Parts;
  Job(Parts parts, World& world);

  Settings settings_;
  Layout layout_;
  std::unique_ptr<BatchSource> train_;
  std::unique_ptr<BatchSource> validation_;
  Runner runner_;
  std::vector<Parameter> parameters_;
  AdamW optimizer_;
  int64_t steps_done_ = 0;
  int64_t position_ = 0;  // In the training source.
};

}  // namespace tessera
