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
// With NCCL, calls on GPU tensors stay in order, and so do the other calls, but the two kinds are
// not ordered with each other. A wait for GPU tensors blocks the current stream, not the host, and
// all ranks must make their calls in the same order across all groups.
//
// A call that fails or times out throws, naming the group and the call. All later calls on the
// group then fail, as do calls on any group that shares its communicator (see Channel in world.h).
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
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

  // Waits for the call. Returns what the blocking form of the call returns, or for an in-place call
  // the tensor that it changes. Wait may be called more than once.
  at::Tensor Wait();

 private:
  friend class Group;
  explicit Work(std::function<at::Tensor()> finish) : finish_(std::move(finish)) {}

  std::function<at::Tensor()> finish_;
  at::Tensor result_;
  std::exception_ptr failure_;
};

// The time that the calling thread has spent waiting for collectives so far. A GPU's waits do not
// count.
std::chrono::nanoseconds TimeWaitedForPeers();

// A set of ranks that communicate, like a PyTorch process group. It is a cheap handle, and copies
// share one queue of calls. Only one thread at a time may use it.
class Group {
 public:
  // A group of this rank alone. Its collectives move nothing, and may return their input.
  Group();
  Group(Membership membership, std::shared_ptr<Backend> backend);

  const std::string& name() const { return membership_->name; }
  // This rank's index in the group, from 0 to size() - 1. Roots and peers are numbered the same
  // way.
  int rank() const { return membership_->index; }
  int size() const { return membership_->size(); }
  const std::vector<int>& world_ranks() const { return membership_->ranks; }

  // Return this rank's shard of `size` indices, and a view of this rank's shard of `whole` along
  // `dim`.
  Range LocalRange(int64_t size) const { return SplitRange(size, this->size(), rank()); }
  at::Tensor LocalSlice(const at::Tensor& whole, int64_t dim) const;
  // Throws unless the length of `local` along `dim` is that of LocalRange(size).
  void CheckSlice(const at::Tensor& local, int64_t dim, int64_t size) const;

  // Reduces `tensor` over the ranks, in place. Every rank gets the same bits.
  void AllReduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum) const;
  Work StartAllReduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum) const;

  // Concatenates the ranks' slices along `dim`, whose whole length is `size`.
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

  // Splits `input` along dim 0, and sends the i-th part, of send_rows[i] rows, to rank i. The
  // result has receive_rows[i] rows from each rank i, in rank order.
  at::Tensor AllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                      at::IntArrayRef receive_rows) const;
  Work StartAllToAll(const at::Tensor& input, at::IntArrayRef send_rows,
                     at::IntArrayRef receive_rows) const;

  // Overwrites `tensor` on every rank with that of member `root`.
  void Broadcast(const at::Tensor& tensor, int root) const;
  Work StartBroadcast(const at::Tensor& tensor, int root) const;

  // Point-to-point sends and receives, in which only the named peers take part. A send may block
  // until its receive has begun, so two ranks that send to each other must each put both directions
  // in one exchange.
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

  // Returns a flat CPU tensor of `bytes` bytes for each member, in memory that all members share,
  // or an empty vector if they share none. Each member writes its own buffer. After a barrier it
  // may read the others' buffers in place, until it calls SharedBuffers again. All members must ask
  // for the same size, and all must make that barrier.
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
  std::shared_ptr<Backend> backend_;  // Null if this rank has no peer to communicate with.
};

}  // namespace tessera
