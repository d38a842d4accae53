// Collectives among one set of ranks. They know nothing of autograd: see autograd/collectives.h.
//
//   group.AllReduce(loss);
//   Work work = group.StartAllGather(shard, /*dim=*/0, /*size=*/rows);
//   ...  // Compute meanwhile.
//   at::Tensor whole = work.Wait();
//
// All ranks of a group must make the same calls in the same order, and the calls complete in that
// order. Tensors may be empty or non-contiguous, and a dim may be negative. A dim is divided among
// the ranks by SplitRange. Sums of bfloat16 and float16 are taken in float32 and rounded once.
//
// With NCCL, the order holds among the calls on GPU tensors and among the others. A wait there
// holds up the current stream, not the host, and all ranks must make their calls on all groups in
// one order.
//
// A call that fails or times out throws, naming the group and the call. The group is then dead,
// and so are those on the same Channel of the same ranks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "parallel/backend.h"
#include "parallel/range.h"

namespace tessera {

// A call in flight. Until Wait returns, do not change or resize the call's tensors, nor read those
// that it writes. A call whose Work is dropped still runs.
class [[nodiscard]] Work {
 public:
  Work() = default;
  Work(Work&&) = default;
  Work& operator=(Work&&) = default;

  // Returns what the blocking form returns, or the tensor that it changes. It may be called again.
  at::Tensor Wait();

 private:
  friend class Group;
  explicit Work(std::function<at::Tensor()> finish) : finish_(std::move(finish)) {}

  std::function<at::Tensor()> finish_;
  at::Tensor result_;
  std::exception_ptr failure_;
};

// A cheap handle; copies share one queue of calls. One thread at a time may use it.
class Group {
 public:
  // A group of this rank alone. Its collectives move nothing, and may return their input.
  Group();
  Group(Membership membership, std::shared_ptr<Backend> backend);

  const std::string& name() const { return membership_->name; }
  int rank() const { return membership_->index; }  // From 0 to size() - 1, as roots and peers are.
  int size() const { return membership_->size(); }
  const std::vector<int>& world_ranks() const { return membership_->ranks; }

  // This rank's part of `size` indices, and a view of that part of a tensor.
  Range LocalRange(int64_t size) const { return SplitRange(size, this->size(), rank()); }
  at::Tensor LocalSlice(const at::Tensor& whole, int64_t dim) const;
  // Throws unless `local` is such a part.
  void CheckSlice(const at::Tensor& local, int64_t dim, int64_t size) const;

  // In place. Every rank gets the same bits.
  void AllReduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum) const;
  Work StartAllReduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum) const;

  // Joins the ranks' slices along `dim` to its whole `size`.
  at::Tensor AllGather(const at::Tensor& local, int64_t dim, int64_t size) const;
  Work StartAllGather(const at::Tensor& local, int64_t dim, int64_t size) const;

  // Fills in the rest of a contiguous tensor whose LocalSlice along dim 0 this rank has written.
  Work StartAllGatherInPlace(const at::Tensor& whole) const;

  // Sums over ranks and keeps this rank's slice of `dim`. With a wider floating-point `dtype`, the
  // result is as if the input had been cast to it first.
  at::Tensor ReduceScatter(const at::Tensor& whole, int64_t dim,
                           std::optional<at::ScalarType> dtype = {}) const;
  Work StartReduceScatter(const at::Tensor& whole, int64_t dim,
                          std::optional<at::ScalarType> dtype = {}) const;

  // Sends rank i the next send_rows[i] rows of `input`. The result has receive_rows[i] rows from
  // each rank i in turn.
  at::Tensor AllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                      at::IntArrayRef receive_rows) const;
  Work StartAllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                     at::IntArrayRef receive_rows) const;

  // In place.
  void Broadcast(const at::Tensor& tensor, int root) const;
  Work StartBroadcast(const at::Tensor& tensor, int root) const;

  // Only the peers take part. A send may not complete before its receive has begun, so two ranks
  // that send to each other must each put both directions in one exchange.
  void Exchange(std::vector<Message> sends, std::vector<Message> receives) const;
  Work StartExchange(std::vector<Message> sends, std::vector<Message> receives) const;
  void Send(const at::Tensor& tensor, int to) const { Exchange({{tensor, to}}, {}); }
  void Receive(const at::Tensor& tensor, int from) const { Exchange({}, {{tensor, from}}); }
  Work StartSend(const at::Tensor& tensor, int to) const {
    return StartExchange({{tensor, to}}, {});
  }
  Work StartReceive(const at::Tensor& tensor, int from) const {
    return StartExchange({}, {{tensor, from}});
  }

  void Barrier() const;
  Work StartBarrier() const;

  // A flat CPU tensor of `bytes` bytes for each member, or none unless the members share memory.
  // Each writes its own, and after a barrier may read the others' in place, until it asks again.
  // All must ask for the same size, and have that barrier.
  std::vector<at::Tensor> SharedBuffers(int64_t bytes) const;

 private:
  struct Plan;

  Plan PlanBarrier() const;
  Plan PlanInPlace(Call call, const at::Tensor& tensor) const;
  Plan PlanBroadcast(const at::Tensor& tensor, int root) const;
  Plan PlanAllGather(const at::Tensor& local, int64_t dim, int64_t size) const;
  Plan PlanReduceScatter(const at::Tensor& whole, int64_t dim,
                         std::optional<at::ScalarType> dtype) const;
  Plan PlanAllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                    at::IntArrayRef receive_rows) const;
  Plan PlanExchange(std::vector<Message> sends, std::vector<Message> receives) const;
  at::Tensor Run(Plan plan) const;
  Work Start(Plan plan) const;

  std::shared_ptr<const Membership> membership_;
  std::shared_ptr<Backend> backend_;  // Null when there is nobody to talk to.
};

}  // namespace tessera
