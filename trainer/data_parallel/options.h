// The process groups and options of the data-parallel engine.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "parallel/group.h"
#include "parallel/layout.h"
#include "parallel/range.h"
#include "parallel/world.h"

namespace tessera {

// For DDP `shard` has one rank, for FSDP `replicate` has one rank, and for HSDP both have several.
struct DataParallelGroups {
  Group shard;      // Splits one copy of the weights, gradients and optimizer state.
  Group replicate;  // Holds the same shard of different copies.
  Group model;      // Works on the same samples. Every parameter's own Sharding lies within it.
  Group axial;      // The ranks of `model` over which no parameter is sharded.
  Group data;       // `shard` x `replicate`. Needed only for unsharded parameters.

  Group pipeline;  // Holds the other pipeline stages.
  // Optional: the ranks of `shard` on another channel, so that reduce-scatters overlap all-gathers.
  std::optional<Group> scatter;

  // Returns this rank's groups under `layout`. With `module`, they are the groups for parameters on
  // that module's own mesh. With `pipeline_ranks`, they are for a tied parameter that all those
  // pipeline ranks hold, and those ranks then count as replicas.
  static DataParallelGroups Of(World& world, const Layout& layout,
                               std::optional<Layout::Module> module = {},
                               const std::set<int>& pipeline_ranks = {});
};

// Where the shards of one parameter lie. They are cut from the flattened part of the parameter that
// its Sharding gives to this rank.
struct ShardPlacement {
  // The elements of that part that a member of `groups.shard` holds.
  Range ElementsOf(int member) const {
    return ClipTo(SplitRange(bucket_size, groups.shard.size(), member), in_bucket);
  }

  DataParallelGroups groups;
  Range in_bucket;
  int64_t bucket_size = 0;
};

struct DataParallelOptions {
  // The compute dtype; by default, that of the parameters. The master weights keep their own dtype,
  // or take this one if it is wider. A submodule that has floating-point buffers of its own, as
  // BatchNorm does, computes with its master weights.
  std::optional<at::ScalarType> param_dtype;
  // The dtype in which gradients are summed over ranks; by default, that of the master weights.
  std::optional<at::ScalarType> reduce_dtype;
  // Leaves `.grad` in the reduce dtype. libtorch's own optimizers do not support that.
  bool keep_low_precision_grads = false;

  // If false, a unit's gathered weights stay until its backward.
  bool reshard_after_forward = true;
  // How many units ahead to start all-gathering weights.
  int forward_prefetch = 1;
  int backward_prefetch = 1;
  // If true, backward prefetches only after the current unit's gradients are computed, though still
  // before they are reduced. It corresponds to FSDP's BACKWARD_POST.
  bool backward_prefetch_late = false;
  // Bounds memory by keeping the host from running ahead. Before an all-gather, the host waits
  // until the device has finished with all freed gathered weights except the most recent. It has no
  // effect on a CPU, where the host is never ahead.
  bool limit_all_gathers = true;
  // Keeps the master weights and their gradients in host memory, so the optimizer runs there too.
  bool cpu_offload = false;
  // Also keeps a copy of each rank's shard in the compute dtype, for an optimizer that updates both
  // in one pass. All-gathers then need no cast, and with one shard no copy either. See
  // DataParallelEngine::UpdateWeights.
  bool keeps_rounded_weights = false;
  // The names of frozen parameters that are held only in the compute dtype.
  std::set<std::string> without_master;
  // Selects, by name, parameters that are replicated rather than sharded. Their gradients are still
  // reduced.
  std::function<bool(const std::string&)> is_unsharded;
  // Selects, by name, parameters that are all-gathered in fp8, with one scale per tensor. The
  // module sees weights rounded to fp8, as an fp8 linear layer would round them anyway.
  std::function<bool(const std::string&)> is_gathered_in_fp8;

  // Overrides the engine's groups for the named parameters. An override must span the same ranks
  // overall, or for a tied parameter, the corresponding ranks of several pipeline stages.
  // Parameters share a bucket only if they share the pointer.
  std::map<std::string, std::shared_ptr<const DataParallelGroups>> groups_of;
  // The names of the parameters and buffers that only other stages of a pipeline hold. The engine
  // leaves them alone.
  std::set<std::string> elsewhere;

  // Broadcasts the first rank's weights and buffers at construction. If false, they must already be
  // equal on all ranks.
  bool sync_module_states = true;
  // Seeds the initialization of a ShardedModule's parameters that have no values yet. With nullopt
  // they are zeros, for a checkpoint to fill.
  std::optional<uint64_t> seed = 0;
  // The device to move the module to; by default, it stays where it is. Of the weights, only this
  // rank's shard is moved.
  std::optional<at::Device> device;
  // Optional. The label of each unit's backward in a Timeline.
  std::vector<std::string> unit_names;
};

}  // namespace tessera
