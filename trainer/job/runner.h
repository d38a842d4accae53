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
#include <vector>

#include "models/model.h"
#include "parallel/group.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data/loader.h"
#include "trainer/data_parallel/engine.h"
#include "trainer/job/stage_plan.h"

namespace tessera {

// A term with nothing to count in the samples is absent.
struct Losses {
  double total = 0;                     // What training minimizes.
  std::optional<double> primary;        // The same without auxiliary terms, if any other is there.
  std::map<std::string, double> terms;  // Their means, before their weights.
  Pictures pictures;                    // Of an evaluation's first sample, on the first rank.
};

// Whether a term is what the model is trained for, and no statistic or auxiliary term.
inline bool IsPrimary(const LossTerm& term) { return term.weight != 0 && !term.is_auxiliary; }

// The methods are collectives, and give every rank the same result.
class Runner {
 public:
  // The model goes to the world's device. The plan must be of it, and is by default the plain one.
  Runner(std::shared_ptr<Model> model, World& world, const Layout& layout,
         const DataParallelOptions& options, std::optional<StagePlan> plan = {});

  const Model& model() const { return *model_; }
  const StagePlan& plan() const { return plan_; }
  const Partition& partition() const { return plan_.partition; }
  const DataParallelEngine& engine() const { return engine_; }

  // This rank's share of one global batch.
  struct Inputs {
    std::vector<MicroBatch> batches;
    // [terms], on the device: what each term's sum is multiplied by, and its count in the batch.
    at::Tensor factors;
    at::Tensor counts;
  };
  Inputs Prepare(std::vector<MicroBatch> batches) const;

  // Adds the gradients of one global batch to the parameters'. Returns the mean of each term and
  // then its count, in float64 on the device, and waits for the device only if the model does.
  at::Tensor Backpropagate(const Inputs& inputs);

  // The most memory that forward passes of the last such call have left for their backwards at
  // once.
  int64_t activation_bytes() const { return activation_bytes_; }

  // Of the micro-batch whose stage is running, or being recomputed, within its global batch.
  int64_t first_running_sample() const { return *first_running_sample_; }

  // Over all samples of the source, with no dropout. Before each batch it asks `gives_up`, if there
  // is one, and is cancelled if that holds. It must answer alike on all ranks.
  absl::StatusOr<Losses> Evaluate(Loader& loader, const std::function<bool()>& gives_up = nullptr);

  // Names and weighs such means, once they are on the CPU. It is no collective.
  Losses Interpret(const at::Tensor& means) const;

 private:
  at::Tensor Count(const std::vector<MicroBatch>& batches) const;
  at::Tensor Forward(int chunk, MicroBatch batch, const PassOptions& options, Tensors& activations,
                     Pictures* pictures = nullptr) const;
  at::Tensor Factors(const at::Tensor& counts) const;
  at::Tensor Means(const at::Tensor& own_sums, const at::Tensor& counts) const;

  std::shared_ptr<Model> model_;
  StagePlan plan_;
  std::vector<size_t> stages_;  // Of the plan, for each of this rank's units.
  std::vector<LossTerm> terms_;
  Group data_;  // The ranks that see other samples than this one.
  DataParallelEngine engine_;
  int64_t activation_bytes_ = 0;
  std::shared_ptr<int64_t> first_running_sample_ = std::make_shared<int64_t>();
};

}  // namespace tessera
