// What the data-parallel engine needs to know: its groups and its options.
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
#include "parallel/world.h"

namespace tessera {

// DDP has a `shard` of one rank, FSDP a `replicate` of one rank, and HSDP neither.
struct DataParallelGroups {
  Group shard;      // Splits one copy of the weights, gradients and optimizer state.
  Group replicate;  // Holds the same shard of different copies.
  Group model;      // Works on the same samples. Every parameter's own Sharding lies within it.
  Group axial;      // The part of `model` that splits no parameter.
  Group data;  // `shard` and `replicate` together. Only parameters that are not sharded need it.

  Group pipeline;  // Holds the other parts of the model.

  // With a `module`, for the parameters that have its mesh. With `pipeline_ranks`, for one that
  // those all hold: they then count as replicas.
  static DataParallelGroups Of(World& world, const Layout& layout,
                               std::optional<Layout::Module> module = {},
                               const std::set<int>& pipeline_ranks = {});
};

struct DataParallelOptions {
  // What the module computes in; by default, what its parameters have. The master weights keep
  // their own dtype, or take this one if it is wider. A module that has floating-point buffers of
  // its own, as BatchNorm does, computes with its master weights.
  std::optional<at::ScalarType> param_dtype;
  // What gradients are summed over ranks in; by default, the master weights' dtype.
  std::optional<at::ScalarType> reduce_dtype;
  // Leaves `.grad` in the reduce dtype. libtorch's own optimizers cannot take that.
  bool keep_low_precision_grads = false;

  // If false, a unit's gathered weights stay until its backward.
  bool reshard_after_forward = true;
  // The weights of so many units are gathered ahead.
  int forward_prefetch = 1;
  int backward_prefetch = 1;
  // Backward gathers ahead only once a unit's gradients are computed, though still before they are
  // reduced.
  bool backward_prefetch_late = false;
  // Before a gather, the host waits until a device is through with all but the last gathered
  // weights that it has freed. On a CPU the host is never ahead.
  bool limit_all_gathers = true;
  // The master weights and their gradients live on the host, and so then does an optimizer.
  bool cpu_offload = false;
  // Keeps each rank's shard in the compute dtype too, for an optimizer that updates both in one
  // pass. No gather then casts the weights, and with one shard none copies them. See
  // DataParallelEngine::UpdateWeights.
  bool keeps_rounded_weights = false;
  // Chooses, by their names, parameters that each rank is to hold whole. Their gradients are still
  // reduced.
  std::function<bool(const std::string&)> is_unsharded;
  // Chooses likewise those that are gathered in fp8, with a scale each. The module sees them so
  // rounded, which an fp8 linear layer would do anyway.
  std::function<bool(const std::string&)> is_gathered_in_fp8;

  // By name, the parameters that have other groups than the engine's. The ranks of those must
  // together be the same, or for a tied parameter, the same in several stages. Parameters travel
  // together only if they share the pointer.
  std::map<std::string, std::shared_ptr<const DataParallelGroups>> groups_of;
  // The names of the parameters and buffers that only other stages of a pipeline hold. The engine
  // leaves them alone.
  std::set<std::string> elsewhere;

  // All ranks start from the first one's weights and buffers. If false, they must have the same
  // already.
  bool sync_module_states = true;
  // For the parameters of a ShardedModule that have no values yet. With none they are zeros, for a
  // checkpoint to fill.
  std::optional<uint64_t> seed = 0;
  // Where the module is to be; by default, where it is. Of its weights, only a rank's shard goes
  // there.
  std::optional<at::Device> device;
  // For a Timeline to show each unit's backward by, if there are any.
  std::vector<std::string> unit_names;
};

}  // namespace tessera
