// Runs a model's stages over global batches, through the data-parallel engine.
//
// Each loss term is divided once, by its count over the whole batch. After that every reduction is
// a plain sum, so it does not matter how the samples fall among ranks and micro-batches.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/model.h"
#include "parallel/group.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data/batch_source.h"
#include "trainer/data_parallel/engine.h"

namespace tessera {

struct BatchOptions {
  int64_t global_size = 1;
  std::optional<int64_t> micro_size;
};

struct Losses {
  double total = 0;
  std::map<std::string, double> terms;  // Their means, before their weights.
};

// The methods are collectives, and give every rank the same result.
class Runner {
 public:
  // The model goes to the world's device.
  Runner(std::shared_ptr<Model> model, World& world, const Layout& layout,
         const DataParallelOptions& options, BatchOptions batch);

  const Model& model() const { return *model_; }
  const DataParallelEngine& engine() const { return engine_; }

  // Adds the gradients of the batch that starts at `position` to the parameters'. Returns the mean
  // of each term, in float64 on the device, and never waits for the device.
  at::Tensor Backpropagate(const BatchSource& source, int64_t position, int64_t step);

  // Over one pass of the source, with no dropout.
  Losses Evaluate(const BatchSource& source);

  // Names and weighs such means, once they are on the CPU. It is no collective.
  Losses Interpret(const at::Tensor& means) const;

 private:
  std::vector<MicroBatch> ReadOwnPart(const BatchSource& source, Range positions,
                                      int64_t step) const;
  at::Tensor Count(const std::vector<MicroBatch>& batches) const;
  at::Tensor Forward(MicroBatch batch, bool sync) const;
  at::Tensor Factors(const at::Tensor& counts) const;
  at::Tensor Means(const at::Tensor& own_sums, const at::Tensor& counts) const;

  std::shared_ptr<Model> model_;
  std::vector<Stage> stages_;
  std::vector<LossTerm> terms_;
  Group data_;  // The ranks that see other samples than this one.
  BatchOptions batch_;
  uint64_t seed_;
  DataParallelEngine engine_;
};

}  // namespace tessera
