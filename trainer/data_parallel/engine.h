// The data-parallel engine: DDP, FSDP and HSDP over any module whose forward is divided into units.
// A unit, such as a transformer block, is the granularity of all-gathers and gradient reductions.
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
    // Calls `body` with the unit's parameters all-gathered. `body` must return every tensor through
    // which gradients will flow back. Double backward is not supported. With `defers`, which
    // needs BeginInterleaving, backward leaves the unit's weight gradients to RunDeferred.
    Tensors Run(size_t unit, const std::function<Tensors(const Tensors&)>& body,
                const Tensors& inputs, bool defers = false);
    void RunDeferred() const;

   private:
    friend class DataParallelEngine;
    Pass(std::shared_ptr<Units> units, const PassOptions& options);

    at::Tensor MarkStart() const;
    Tensors MarkEnd(size_t call, const at::Tensor& start, Tensors outputs) const;

    std::shared_ptr<Units> units_;
    std::shared_ptr<BackwardPass> backward_;
  };

  enum class Quantity : uint8_t { kWeights, kGradients };

  // `units` lists the parameters of each unit, in the order in which the units usually run, which
  // prefetching follows. Each parameter of the module must be in one unit, or if it is tied, in
  // several.
  DataParallelEngine(const torch::nn::Module& module, const std::vector<Tensors>& units,
                     DataParallelGroups groups, const DataParallelOptions& options = {});

  Pass StartPass(const PassOptions& options = {}) const;

  // For pipeline parallelism, where each pass covers only some units and the passes interleave.
  // Between these two calls the weights must not change, and gathered weights that would be kept
  // from forward to backward are kept throughout. No pass may set `sync`, `average` or
  // `skip_unused`, and the last pass over each unit must set `scatter`. EndInterleaving then
  // all-reduces all gradients over the replicas and adds them to `.grad`.
  void BeginInterleaving() const;
  void EndInterleaving() const;

  // For clipping each sample's gradient. After a pass without `scatter`, ClipAndSetAside scales
  // this data-parallel rank's gradient so that its norm, times `factor`, is at most `max_norm`, and
  // adds it to those set aside before. ReduceSetAside sums those over the ranks into `.grad`. The
  // model group must hold the whole model, with no parameter on groups of its own.
  void ClipAndSetAside(double max_norm, double factor, Kernels kernels) const;
  void ReduceSetAside() const;

  // The parameters that this rank's pipeline stage holds.
  std::vector<Parameter> parameters() const;
  std::vector<ShardPlacement> placements() const;  // One for each of parameters().
  const DataParallelGroups& groups() const;
  at::Device device() const;

  // Resets the parameters' gradients, and discards any state left by a pass that threw.
  void DropGradients() const;

  // With `keeps_rounded_weights`, RoundedWeights returns for each of parameters() its copy in the
  // compute dtype, or an undefined tensor if it has none. UpdateWeights calls `update`, which may
  // change the master weights and must then update those copies to match. A change made outside
  // UpdateWeights is detected, and costs a cast.
  std::vector<at::Tensor> RoundedWeights() const;
  void UpdateWeights(const std::function<void()>& update) const;

  // The 2-norm of all gradients of the whole model, as a float64 scalar.
  at::Tensor GradientNorm(Kernels kernels = Kernels::kFast) const;

  // All-gathers the weights or gradients of this pipeline stage, a bucket at a time, and calls
  // `visit` with each whole tensor on every rank. An undefined gradient appears as zeros.
  void VisitWhole(Quantity quantity,
                  const std::function<void(const Parameter&, const at::Tensor&)>& visit) const;

  // This rank's part of the master weights, and the buffers, for a checkpoint.
  Shards State() const;

  // A line for each set of parameters that is gathered and reduced together.
  std::vector<std::string> DescribeBuckets() const;

  // Broadcasts the first rank's buffers, as also happens at the end of each backward with `sync`.
  void SyncBuffers() const;

 private:
  std::shared_ptr<Units> units_;
};

}  // namespace tessera
