// The interface behind a Group. A Call describes one collective or exchange as plain data, and a
// Backend carries it out.
//
// Group handles all shapes, strides and dims, so a backend sees only flat, contiguous tensors and
// element counts. A "member" is a rank as numbered within its group, and a "block" is the part of a
// flat tensor that belongs to one member.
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

// A tensor to send to, or to receive from, member `peer` of the group.
struct Message {
  at::Tensor tensor;
  int peer = 0;
};

struct Call {
  // Sums of types narrower than float32 are taken in float32 and rounded once.
  enum class Kind : uint8_t {
    kAllReduce,      // `output`, in place.
    kAllGather,      // `input` is this rank's block of `output`, and may alias it.
    kReduceScatter,  // `output`, perhaps of another dtype, sums this rank's block of each `input`.
    kAllToAll,       // Block i of `input` goes to rank i; block i of `output` comes from rank i.
    kBroadcast,      // `output`, in place, from `root`.
    kExchange,       // `sends` and `receives`, all at once. Only their peers take part.
    kBarrier,
  };

  Kind kind = Kind::kBarrier;
  at::Tensor input;
  at::Tensor output;
  std::vector<int64_t> input_blocks;  // The size of each block in elements, if there are blocks.
  std::vector<int64_t> output_blocks;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  std::vector<Message> sends;  // Messages between two ranks arrive in order.
  std::vector<Message> receives;
  std::string group;  // The group's name, since several groups may share a backend.
  // For error messages and reports: the call's position among this rank's calls on the backend,
  // counted from 1; the shape of the caller's tensor; and the Span::Path() at the call.
  int64_t number = 0;
  std::optional<at::DimVector> shape;
  std::string caller;

  // If `times` is not null, a backend that knows when the call really ran records that there,
  // before the wait returns.
  struct Times {
    double begin = 0;
    double end = 0;
  };
  std::shared_ptr<Times> times;

  // The size of the whole (unsharded) tensor, or the total size of all messages.
  int64_t bytes() const;

  // Such as "all-reduce (sum) of 8 Float". It is the same on all ranks of a correct collective.
  std::string ToString() const;

  // Visits the tensors that the call has, which `visit` may replace.
  void ForEachTensor(const std::function<void(at::Tensor&, bool is_output)>& visit);
};

// Returns the seconds since 1970, so that times from different hosts agree as well as their clocks
// do.
double WallSeconds();

// A view of the bytes of a call's tensor.
at::Tensor AsBytes(const at::Tensor& flat);

class CallHistory;

// A group's name, ranks and settings, as one of its members sees them.
struct Membership {
  std::string name = "self";
  std::vector<int> ranks = {0};  // Ranks of the job, in the group's order.
  int index = 0;                 // This rank's index in `ranks`.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  std::shared_ptr<CallHistory> history;  // If not null, every call is recorded in it.

  int size() const { return static_cast<int>(ranks.size()); }
  // A short text that tells `ranks` from other lists, for keys of the store.
  std::string Fingerprint() const;
};

// Such as "0, 2, 4, 6", with the middle of a long list left out.
std::string DescribeRanks(std::span<const int> ranks);

// Such as: all-reduce (sum) of 8 Float on group "tensor" (ranks 0, 1), call 7, of shape [2, 4], in
// forward 0.0 > lm_head
std::string Describe(const Call& call, const Membership& membership);

// Runs `action`, and if it throws, returns a message that names the call, the group and the cause.
std::optional<std::string> FailureOf(const Call& call, const Membership& membership,
                                     const std::function<void()>& action);

// Carries out one rank's calls on one group, in the order in which they were made. After a call has
// failed, all later calls fail too.
class Backend {
 public:
  // Waits for a call, and throws if the call failed. Invoke it at most once.
  using Waiter = std::function<void()>;

  // Never waits for a peer.
  virtual ~Backend() = default;

  // Begins the call without waiting for a peer, and keeps its tensors alive until it is done. NCCL
  // does wait the first time that a call needs a new path to a peer.
  virtual Waiter Start(Call call) = 0;

  // The same as Start(call)(), which a backend may be able to do faster.
  virtual void Run(Call call) { Start(std::move(call))(); }

  // See Group::SharedBuffers.
  virtual std::vector<at::Tensor> SharedBuffers(int64_t /*bytes*/) { return {}; }

  // Shuts the backend down cleanly. All members call it together, and it may wait for them. No call
  // may follow.
  virtual void Close() {}

  int64_t NumberNextCall() { return ++calls_; }

 private:
  int64_t calls_ = 0;
};

}  // namespace tessera
