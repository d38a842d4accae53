// The data-parallel engine's internal state, which all passes share: a module's parameters, grouped
// into buckets. A "part" is a bucket with its reducer, and each unit uses a list of parts.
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

  // Parameters share a bucket if the same units use them and they agree in their groups, dtype,
  // device, how they are gathered, whether they are frozen, and whether they are replicated over
  // the model group. A collective.
  Units(const torch::nn::Module& module, const std::vector<std::vector<at::Tensor>>& units,
        DataParallelGroups groups, DataParallelOptions options);

  // The compute device, which is also where small tensors for collectives belong.
  at::Device device() const {
    return parts.empty() ? options.device.value_or(at::kCPU) : parts[0].bucket->device();
  }

  // Whether all of the engine's replicas hold the same parts of the parameters.
  bool ReplicasAreAlike() const { return options.groups_of.empty(); }
  // All-reduces `tensor` over ranks that together hold all of this pipeline stage's parameters.
  void ReduceOverModel(const at::Tensor& tensor, ReduceOp op) const;

  // Frees gathered weights that earlier passes kept, which may predate the last optimizer step, and
  // refreshes the fp8 scales.
  void ResetGatheredWeights() const;
  // Recomputes the fp8 scales from the current weights, with one collective per group for all
  // parts.
  void RefreshFp8Scales() const;

  // Whether the part's gathered weights are kept from forward to backward. DDP always keeps them,
  // trading memory for speed, unless it offloads to the CPU.
  bool KeepsGathered(size_t part) const {
    return !options.reshard_after_forward ||
           (parts[part].bucket->shard().size() == 1 && !options.cpu_offload);
  }

  // All-gather or free the weights of the parts in `some`, observing `limit_all_gathers`.
  void StartGather(const std::vector<size_t>& some);
  void Release(const std::vector<size_t>& some);

  // Starting first finishes the reduce-scatters before, so that only one unit's whole gradients are
  // in flight at a time. With `syncs`, a finished part goes on to its all-reduce. Under offload a
  // part is finished one call later, after its copy to the host.
  void StartReduceScatters(const std::vector<size_t>& some, bool syncs);
  void FinishReduceScatters(bool syncs);
  void FinishAllReduceScatters(bool syncs);

  // Waits for the gradient all-reduces of these parts, adds the results to `.grad`, and syncs the
  // buffers. This ends a step's backward.
  void Deliver(const std::vector<size_t>& some, const PassOptions& pass) const;
  // Broadcasts the first data-parallel rank's buffers to the others.
  void SyncBuffers() const;

  DataParallelGroups groups;
  DataParallelOptions options;
  std::vector<Part> parts;
  std::vector<std::vector<size_t>> parts_of_unit;
  Shards buffers;
  bool interleaves = false;
  // The parts with a reduce-scatter, a copy to the host, or an all-reduce in flight.
  std::vector<size_t> scattering;
  std::vector<size_t> landing;
  std::vector<size_t> syncing;
  std::weak_ptr<BackwardPass> running;  // The pass whose weights are bound for backward.
  std::deque<c10::Event> releases;      // Frees that the device may not have reached yet.
};

}  // namespace tessera
