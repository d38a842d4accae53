// Parameters that travel together, as one flat tensor that is split evenly over the shard group.
//
// At rest, a parameter's tensor is a view of this rank's master shard: flat and perhaps empty, or
// in its own shape when there is one shard. While bound, it is a view of the gathered weights.
// Those always live in one storage, whose memory is freed and refilled, so that the views that
// autograd saved in forward are good again in backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/range.h"
#include "parallel/shard.h"
#include "trainer/data_parallel/options.h"

namespace tessera {

class Bucket {
 public:
  struct Slot {
    Parameter parameter;
    std::vector<int64_t> shape;
    // In the flat tensor, where padding may follow it. The matrices come first and the vectors
    // after them, so that the weights of sibling layers follow each other, and so do their biases.
    Range place;
    at::Tensor resting;
    at::Tensor bound;
  };

  // Takes the parameters over. Those that have values get the first rank's, so it is a collective.
  Bucket(const std::vector<Parameter>& parameters, at::Device device, at::ScalarType master_dtype,
         at::ScalarType compute_dtype, const DataParallelGroups& groups,
         const DataParallelOptions& options);

  const std::vector<Slot>& slots() const { return slots_; }
  const at::Tensor& master() const { return master_; }
  const Group& shard() const { return shard_; }
  at::Device device() const { return gathered_.device(); }  // Where it is computed with.
  at::ScalarType compute_dtype() const { return gathered_.scalar_type(); }
  int64_t size() const { return gathered_.numel(); }
  bool is_bound() const { return bound_; }
  bool is_resident() const { return resident_; }
  bool needs_gather() const {
    return !resident_ && !ComputesWithMaster() && !ComputesWithRounded();
  }
  bool IsTrainable() const;

  // A slot's view of a tensor that is laid out like the whole bucket, or like the master shard.
  static at::Tensor InWhole(const at::Tensor& flat, const Slot& slot);
  at::Tensor InShard(const at::Tensor& shard, const Slot& slot) const;

  // The slot's parameter at rest, as a part of the whole.
  Shard ShardOf(const Slot& slot) const;

  // The master shard in the compute dtype, if that is kept. Refreshing makes it so again if the
  // master has been changed in place, unless that was followed by MarkRoundedCurrent.
  const at::Tensor& rounded() const { return rounded_; }
  void RefreshRounded();
  void MarkRoundedCurrent() { rounded_version_ = MasterVersion(); }

  // From now on the weights travel in fp8, under these scales, one for each slot.
  void GatherInFp8(at::Tensor scales) { fp8_scales_ = std::move(scales); }

  // A collective, unless the weights are here or on their way.
  void StartGather();
  // Waits for the weights, and points the parameters at them.
  void Bind();
  void Unbind();
  // Frees the gathered weights.
  void Release();
  // Whether `tensor` would be left dangling by Release.
  bool Backs(const at::Tensor& tensor) const;

 private:
  void Fill(const Slot& slot, const DataParallelGroups& groups, const DataParallelOptions& options);
  void StartQuantizedGather();
  void DequantizeGathered();
  bool ComputesWithMaster() const { return gathered_.is_same(master_); }
  bool ComputesWithRounded() const { return gathered_.is_same(rounded_); }
  int64_t MasterVersion() const;

  Group shard_;
  std::vector<Slot> slots_;
  Range own_;
  at::Tensor master_;
  at::Tensor gathered_;
  at::Tensor rounded_;
  int64_t rounded_version_ = -1;
  at::Tensor fp8_scales_;
  at::Tensor quantized_;  // In place of the gathered weights, until they are bound.
  bool resident_ = false;
  bool bound_ = false;
  Work gather_;
};

}  // namespace tessera
