// Reduces one bucket's gradients, from autograd to the `.grad` of the parameters' shards:
//
//   Open          returns where in a flat buffer backward is to write ("deposit") a gradient
//   StartScatter  reduce-scatters that buffer over the shard group
//   EndScatter    adds the resulting shard to those of earlier micro-batches
//   Land          does that in its place under offload, once the shard has been copied to the host
//   StartSync     all-reduces the total over the replicas
//   Deliver       adds the result to `.grad`
//
// StartScatter, StartSync and Deliver are collectives. Gradients of several micro-batches
// accumulate on the device of the master weights, in the dtype of `.grad`.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "autograd/differentiable.h"
#include "autograd/ops/side_copy.h"
#include "parallel/group.h"
#include "trainer/data_parallel/bucket.h"
#include "trainer/data_parallel/options.h"

namespace tessera {

class Reducer : public std::enable_shared_from_this<Reducer> {
 public:
  // `mirrored` says that the bucket is replicated over the whole model group. Every bucket is
  // replicated over the axial group. Deliver keeps the gradients of those copies bitwise equal.
  Reducer(std::shared_ptr<const Bucket> bucket, DataParallelGroups groups,
          const DataParallelOptions& options, bool mirrored);

  const DataParallelGroups& groups() const { return groups_; }

  // While the returned handle lives, ops that use the bound parameters are set up to deposit their
  // gradients here. Any other use, such as a penalty on the resting weights, accumulates into
  // `.grad` as usual.
  [[nodiscard]] std::shared_ptr<void> Intercept();
  GradientSink::Place Open(size_t slot);

  // While `queue` is not null, the work on gradients goes there. See GradientSink::Deferral.
  void DeferInto(std::vector<std::function<void()>>* queue) { queue_ = queue; }
  GradientSink::Deferral DeferralOf(size_t slot);

  // Declares that a slot may get several deposits before a reduce-scatter, so that they are summed
  // in at least the reduce dtype. All ranks must make the same calls.
  void ExpectSums();
  // Like ExpectSums, for accumulation over micro-batches, which needs the precision of `.grad`.
  void ExpectMicroBatches();

  // Hands over the flat buffer, with zeros wherever no gradient was deposited.
  at::Tensor TakeDeposits();
  // SetAside sums such buffers, and DepositSetAside puts their sum in the place of the deposits.
  void SetAside(const at::Tensor& deposits);
  void DepositSetAside();

  // Drops all gradients that have not been delivered.
  void Discard();

  void StartScatter();
  void EndScatter();
  bool is_landing() const { return landing_.has_value(); }
  void Land();
  void StartSync();

  // For each slot, whether this rank has had a deposit since the last delivery.
  const std::vector<int32_t>& used() const { return used_; }
  // Waits for the all-reduce, and adds the result times `scale` to `.grad`. Skips the slots whose
  // entry in `wanted` is 0.
  void Deliver(double scale, std::span<const int32_t> wanted);

 private:
  struct LastingSink : GradientSink {
    LastingSink(Reducer* reducer, size_t slot) : reducer(reducer), slot(slot) {}
    Place Open() override { return reducer->PlaceOf(slot); }

    Reducer* reducer;
    size_t slot;
  };

  GradientSink::Place PlaceOf(size_t slot);
  void AddToTotal(const at::Tensor& shard);

  std::shared_ptr<const Bucket> bucket_;
  DataParallelGroups groups_;
  at::ScalarType reduce_dtype_;
  at::ScalarType deposit_dtype_;
  at::ScalarType gradient_dtype_;
  // False if there is one shard, which needs no copy to the host and no narrowing cast. The scatter
  // steps then do nothing, and later micro-batches accumulate in `deposits_`.
  bool scatters_;
  bool mirrored_;
  bool offloads_;

  std::vector<std::function<void()>>* queue_ = nullptr;
  std::map<size_t, LastingSink> lasting_;  // By slot.

  at::Tensor deposits_;
  at::Tensor set_aside_;
  std::vector<bool> deposited_;
  std::vector<int32_t> used_;
  std::optional<Work> scatter_;
  // Its input. A CPU's backend would free that when its thread is done, and so make the peak of
  // memory depend on timing.
  at::Tensor scattered_;
  std::optional<SideCopy> landing_;
  at::Tensor total_;
  Work sync_;
};

}  // namespace tessera
