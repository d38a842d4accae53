// What the data-parallel engine needs to know: its groups and its dtypes.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>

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

  static DataParallelGroups Of(World& world, const Layout& layout) {
    const Mesh& mesh = layout.mesh();
    return {.shard = world.GroupAlong(mesh, {Layout::kShard}),
            .replicate = world.GroupAlong(mesh, {Layout::kReplicate}),
            .model = layout.axial_degree() == 1
                         ? world.GroupAlong(mesh, {Layout::kTensor})
                         : world.GroupAlong(mesh, {Layout::kAxial, Layout::kTensor}),
            .axial = world.GroupAlong(mesh, {Layout::kAxial})};
  }
};

struct DataParallelOptions {
  // What the module computes in; by default, what its parameters have. The master weights keep
  // their own dtype, or take this one if it is wider. A module that has floating-point buffers of
  // its own, as BatchNorm does, computes with its master weights.
  std::optional<at::ScalarType> param_dtype;
  // What gradients are summed over ranks in; by default, the master weights' dtype.
  std::optional<at::ScalarType> reduce_dtype;
  // Gathers the next unit's weights while a unit runs forward. Backward always does.
  bool forward_prefetch = true;
  // For the parameters of a ShardedModule that have no values yet. With none they are zeros, for a
  // checkpoint to fill.
  std::optional<uint64_t> seed = 0;
  // Where the module is to be; by default, where it is. Of its weights, only a rank's shard goes
  // there.
  std::optional<at::Device> device;
};

}  // namespace tessera
