// A module's parameters, sorted into buckets, and the state that all passes over them share.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <torch/nn/module.h>

#include <deque>
#include <memory>
#include <vector>

#include "trainer/data_parallel/bucket.h"
#include "trainer/data_parallel/options.h"
#include "trainer/data_parallel/pass_options.h"
#include "trainer/data_parallel/reducer.h"

namespace tessera {

class BackwardPass;

struct Units {
  struct Part {
    std::shared_ptr<Bucket> bucket;
    std::shared_ptr<Reducer> reducer;
    bool in_fp8 = false;
  };

  // Parameters share a bucket if the same units use them, and they agree in their groups, in dtype,
  // in device, in how they are gathered, in being frozen and in being whole on every rank of the
  // model group. It is a collective.
  Units(const torch::nn::Module& module, const std::vector<std::vector<at::Tensor>>& units,
        DataParallelGroups groups, DataParallelOptions options);

  // Where the module computes, and small tensors for collectives belong.
  at::Device device() const {
    return parts.empty() ? options.device.value_or(at::kCPU) : parts[0].bucket->device();
  }

  // Whether all of the engine's replicas hold the same parts of the parameters.
  bool ReplicasAreAlike() const { return options.groups_of.empty(); }
  // Over ranks that together hold all of the stage's parameters.
  void ReduceOverModel(const at::Tensor& tensor, ReduceOp op) const;

  // Forgets what earlier passes kept, which may be older than the last update.
  void StartAfresh() const;
  // From the weights as they are now, with one collective on each group for all parts.
  void RefreshFp8Scales() const;

  // Whether its gathered weights stay from forward to backward. DDP trades memory for speed.
  bool Lingers(size_t part) const {
    return !options.reshard_after_forward ||
           (parts[part].bucket->shard().size() == 1 && !options.cpu_offload);
  }

  // For the parts of a unit, within `limit_all_gathers`.
  void StartGather(const std::vector<size_t>& some);
  void Release(const std::vector<size_t>& some);

  // Ends the syncs of these parts, and with them a step.
  void Deliver(const std::vector<size_t>& some, const PassOptions& pass) const;
  // Gives every data-parallel rank the first one's buffers.
  void SyncBuffers() const;

  DataParallelGroups groups;
  DataParallelOptions options;
  std::vector<Part> parts;
  std::vector<std::vector<size_t>> parts_of_unit;
  Shards buffers;
  bool interleaves = false;
  std::weak_ptr<BackwardPass> running;  // The pass whose weights are bound for backward.
  std::deque<c10::Event> releases;      // Those that the device may not have reached.
};

}  // namespace tessera
