// The data-parallel engine: DDP, FSDP and HSDP over any module whose work is cut into units.
//
//   DataParallelEngine engine(*model, {first->parameters(), second->parameters()}, groups);
//   DataParallelEngine::Pass pass = engine.StartPass();
//   Tensors y = {input};
//   y = pass.Run(0, [&](const Tensors& x) { return Tensors{first->forward(x[0])}; }, y);
//   y = pass.Run(1, [&](const Tensors& x) { return Tensors{second->forward(x[0])}; }, y);
//   y[0].sum().backward();  // Each parameter's .grad is now its shard of the sum over ranks.
//
// Outside Run, a parameter is this rank's shard of the master weights, which is what an optimizer
// updates. Everything here is a collective: all ranks run the same units in the same order, and all
// call backward or none. Within a unit they may use different parameters.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/ops.h"
#include "models/sharded_module.h"
#include "parallel/shard.h"
#include "trainer/data_parallel/options.h"
#include "trainer/data_parallel/pass_options.h"

namespace tessera {

class BackwardPass;
struct Units;

class DataParallelEngine {
 public:
  // One forward pass, and its backward if there is one. Several may be outstanding.
  class Pass {
   public:
    // Calls `body` while the unit's parameters are whole. It must return every tensor through
    // which gradients will come back. There is no second derivative.
    Tensors Run(size_t unit, const std::function<Tensors(const Tensors&)>& body,
                const Tensors& inputs);

   private:
    friend class DataParallelEngine;
    Pass(std::shared_ptr<Units> units, const PassOptions& options);

    at::Tensor MarkStart() const;
    Tensors MarkEnd(size_t unit, const at::Tensor& start, Tensors outputs) const;

    std::shared_ptr<Units> units_;
    std::shared_ptr<BackwardPass> backward_;
  };

  enum class Quantity : uint8_t { kWeights, kGradients };

  // `units` lists the parameters of each unit, in the order in which they mostly run. Each
  // parameter of the module must be in one, or if it is tied, in several.
  DataParallelEngine(const torch::nn::Module& module, const std::vector<Tensors>& units,
                     DataParallelGroups groups, const DataParallelOptions& options = {});

  Pass StartPass(const PassOptions& options = {}) const;

  // For a pipeline, whose passes each cover only some units, and interleave. Between these two the
  // weights must not change, and those that would be kept for a backward are kept throughout. No
  // pass may `sync`, `average` or `skip_unused`, and the last over each unit must `scatter`. The
  // end then syncs all gradients.
  void BeginInterleaving() const;
  void EndInterleaving() const;

  // Those that this rank's stage holds.
  std::vector<Parameter> parameters() const;
  const DataParallelGroups& groups() const;
  at::Device device() const;

  // Forgets the parameters' gradients, and whatever a pass that threw has left behind.
  void DropGradients() const;

  // With `keeps_rounded_weights`: for each of parameters(), its values in the compute dtype, or an
  // undefined tensor. `update` may change the weights, and must then change those alike. Any other
  // change is noticed, and costs a cast.
  std::vector<at::Tensor> RoundedWeights() const;
  void UpdateWeights(const std::function<void()>& update) const;

  // The 2-norm of all gradients of the whole model, as a float64 scalar.
  at::Tensor GradientNorm(Kernels kernels = Kernels::kFast) const;

  // Shows every rank each whole tensor of its stage, a bucket at a time. A missing gradient is
  // zeros.
  void VisitWhole(Quantity quantity,
                  const std::function<void(const Parameter&, const at::Tensor&)>& visit) const;

  // This rank's part of the master weights, and the buffers, for a checkpoint.
  Shards State() const;

  // A line for each set of parameters that is gathered and reduced together.
  std::vector<std::string> DescribeBuckets() const;

  // Gives every rank the first one's buffers, as the end of each synced backward does.
  void SyncBuffers() const;

 private:
  std::shared_ptr<Units> units_;
};

}  // namespace tessera
