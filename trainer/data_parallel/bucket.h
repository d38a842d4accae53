// A bucket of parameters that are all-gathered together, as one flat tensor that is split evenly
// over the shard group. It corresponds to FSDP's FlatParameter.
//
// A parameter is either "resting" or "bound". At rest, its tensor is a view of this rank's shard of
// the master weights: flat and perhaps empty, or in its own shape when there is one shard. While
// bound, it is a view of the all-gathered weights. The gathered weights always use the same
// storage, whose memory is freed and reallocated, so that the views that autograd saved in forward
// are valid again in backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "autograd/ops/side_copy.h"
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
    // The parameter's range in the flat tensor, where padding may follow it. All matrices come
    // before all vectors, so that the weights of sibling layers are adjacent, and so are their
    // biases.
    Range place;
    at::Tensor resting;
    at::Tensor bound;
  };

  // Repoints the parameters' tensors at the bucket's memory. A collective: with
  // `sync_module_states`, parameters that already have values get the first rank's.
  Bucket(const std::vector<Parameter>& parameters, at::Device device, at::ScalarType master_dtype,
         at::ScalarType compute_dtype, const DataParallelGroups& groups,
         const DataParallelOptions& options);

  const std::vector<Slot>& slots() const { return slots_; }
  const at::Tensor& master() const { return master_; }
  const Group& shard() const { return shard_; }
  at::Device device() const { return gathered_.device(); }  // The compute device.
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

  // Returns the slot's resting parameter with its region of the whole tensor, for checkpoints.
  Shard ShardOf(const Slot& slot) const;

  // The master shard cast to the compute dtype, if `keeps_rounded_weights` applies, and otherwise
  // undefined. RefreshRounded casts again if the master has been changed in place since the last
  // refresh or MarkRoundedCurrent.
  const at::Tensor& rounded() const { return rounded_; }
  void RefreshRounded();
  void MarkRoundedCurrent() { rounded_version_ = MasterVersion(); }

  // Makes later all-gathers send the weights in fp8. `scales` has one scale for each slot.
  void GatherInFp8(at::Tensor scales) { fp8_scales_ = std::move(scales); }

  // Starts the all-gather, a collective. Does nothing unless needs_gather().
  void StartGather();
  // Bind all-gathers the weights or waits for them, and points the parameters at them. Unbind
  // points the parameters back at the master shard.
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
  bool offloads_;
  std::vector<Slot> slots_;
  Range own_;
  at::Tensor master_;
  at::Tensor gathered_;
  at::Tensor rounded_;
  int64_t rounded_version_ = -1;
  at::Tensor fp8_scales_;
  at::Tensor quantized_;  // The gathered fp8 bytes, until Bind dequantizes them.
  bool resident_ = false;
  bool bound_ = false;
  std::optional<SideCopy> upload_;  // Dropping it waits for it.
  Work gather_;
};

}  // namespace tessera
