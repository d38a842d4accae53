// Takes one bucket's gradients from autograd to the `.grad` of its resting parameters:
//
//   Open          gives backward the place in a flat tensor where it is to deposit each
//   StartScatter  sums that over the shard group, leaving each rank its shard
//   EndScatter    adds the shard to those of earlier micro-batches
//   StartSync     sums the total over the replicas
//   Deliver       adds that to `.grad`
//
// The two Starts and Deliver are collectives. Gradients of several micro-batches add up where the
// master is, in the dtype of `.grad`.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "autograd/differentiable.h"
#include "parallel/group.h"
#include "trainer/data_parallel/bucket.h"
#include "trainer/data_parallel/options.h"

namespace tessera {

class Reducer : public std::enable_shared_from_this<Reducer> {
 public:
  // All ranks of the model group hold the same `mirrored` bucket, and those of the axial group any
  // bucket.
  Reducer(std::shared_ptr<const Bucket> bucket, DataParallelGroups groups,
          const DataParallelOptions& options, bool mirrored);

  const DataParallelGroups& groups() const { return groups_; }

  // Until the result is dropped, uses of the bound parameters deposit their gradients here. Any
  // other use, such as a penalty on the resting weights, accumulates as usual.
  [[nodiscard]] std::shared_ptr<void> Intercept();
  GradientSink::Place Open(size_t slot);

  // Says that a slot may get several deposits before a scatter. All ranks must agree on it.
  void ExpectSums();
  // The same, for so many that they need the precision of `.grad`.
  void ExpectMicroBatches();

  // Forgets all that has not been delivered.
  void Discard();

  void StartScatter();
  void EndScatter();
  void StartSync();

  // For each slot, whether this rank has had a deposit since the last delivery.
  const std::vector<int32_t>& used() const { return used_; }
  // Leaves `.grad` alone in the slots that are not `wanted`.
  void Deliver(double scale, std::span<const int32_t> wanted);

 private:
  at::Tensor TakeDeposits();

  std::shared_ptr<const Bucket> bucket_;
  DataParallelGroups groups_;
  at::ScalarType reduce_dtype_;
  at::ScalarType deposit_dtype_;
  at::ScalarType gradient_dtype_;
  // If not, there is one shard that needs no moving or narrowing, and later micro-batches add to
  // the deposits.
  bool scatters_;
  bool mirrored_;

  at::Tensor deposits_;
  std::vector<bool> deposited_;
  std::vector<int32_t> used_;
  std::optional<Work> scatter_;
  at::Tensor total_;
  Work sync_;
};

}  // namespace tessera
