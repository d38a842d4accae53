// What lies behind a Group: a call as plain data, and the interface that carries it out.
//
// Group does everything about shapes, strides and dims, so a backend sees only flat, contiguous
// tensors and counts of elements.
#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tessera {

enum class ReduceOp : uint8_t { kSum, kMax, kMin };

// A tensor to send to, or to fill from, a rank of the group.
struct Message {
  at::Tensor tensor;
  int peer = 0;
};

struct Call {
  // Sums of types narrower than float32 are taken in float32 and rounded once.
  enum class Kind : uint8_t {
    kAllReduce,      // `output`, in place.
    kAllGather,      // `input` is this rank's block of `output`, and may lie in it.
    kReduceScatter,  // `output`, perhaps of another dtype, sums this rank's block of each `input`.
    kAllToAll,       // Block i of `input` goes to rank i; block i of `output` comes from rank i.
    kBroadcast,      // `output`, in place, from `root`.
    kExchange,       // `sends` and `receives`, all at once. Only their peers take part.
    kBarrier,
  };

  Kind kind = Kind::kBarrier;
  at::Tensor input;
  at::Tensor output;
  std::vector<int64_t> input_blocks;  // The elements in each block, where a tensor has blocks.
  std::vector<int64_t> output_blocks;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  std::vector<Message> sends;  // Messages between two ranks arrive in order.
  std::vector<Message> receives;
  std::string group;  // Its name, as several groups may share a backend.
  // For reports: its place among this rank's calls on the backend, from 1, the shape of the
  // caller's tensor, and the spans around it.
  int64_t number = 0;
  std::optional<at::DimVector> shape;
  std::string caller;

  // If it is there, a backend that knows when it did the work notes that, before the wait ends.
  struct Times {
    double begin = 0;
    double end = 0;
  };
  std::shared_ptr<Times> times;

  // Of the whole tensor, or of all messages.
  int64_t bytes() const;

  // Such as "all-reduce (sum) of 8 Float". It is the same on all ranks of a correct collective.
  std::string ToString() const;

  // Visits the tensors that the call has, which `visit` may replace.
  void ForEachTensor(const std::function<void(at::Tensor&, bool is_output)>& visit);
};

// Since 1970, so that hosts agree as well as their clocks do.
double WallSeconds();

// A view of the bytes of a call's tensor.
at::Tensor AsBytes(const at::Tensor& flat);

class CallHistory;

// Who a group is.
struct Membership {
  std::string name = "self";
  std::vector<int> ranks = {0};  // Ranks of the job, in the group's order.
  int index = 0;                 // This rank's place among them.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  std::shared_ptr<CallHistory> history;  // If there is one, it is told of every call.

  int size() const { return static_cast<int>(ranks.size()); }
};

// Such as "0, 2, 4, 6", with the middle of a long list left out.
std::string DescribeRanks(std::span<const int> ranks);

// Such as: all-reduce (sum) of 8 Float on group "tensor" (ranks 0, 1), call 7, of shape [2, 4], in
// forward 0.0 > lm_head
std::string Describe(const Call& call, const Membership& membership);

// Runs `action`, and if it throws, returns a message that names the call, the group and the cause.
std::optional<std::string> FailureOf(const Call& call, const Membership& membership,
                                     const std::function<void()>& action);

// Carries out one rank's calls on one group, in the order in which they were made. After a call
// has failed, all later ones do.
class Backend {
 public:
  // Waits for a call, and throws if it failed. It is run once at most.
  using Waiter = std::function<void()>;

  // Never waits for a peer.
  virtual ~Backend() = default;

  // Begins the call without waiting for a peer, and keeps its tensors alive until it is done. NCCL
  // does wait the first time that a call needs a new path to a peer.
  virtual Waiter Start(Call call) = 0;

  // The same as Start(call)(), which a backend may be able to do faster.
  virtual void Run(Call call) { Start(std::move(call))(); }

  // See Group.
  virtual std::vector<at::Tensor> SharedBuffers(int64_t /*bytes*/) { return {}; }

  // The orderly end, on all members together. It may wait for them, and no call may follow.
  virtual void Close() {}

  int64_t NumberNextCall() { return ++calls_; }

 private:
  int64_t calls_ = 0;
};

}  // namespace tessera
