#include "parallel/backends/sparse.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <array>
#include <future>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "parallel/backends/c10d_adapter.h"
#include "parallel/backends/reduce.h"
#include "parallel/tree.h"

namespace tessera {
namespace {

class SparseTransport final : public Transport {
 public:
  SparseTransport(const Membership& membership, SparseConnections connect)
      : self_(membership.index), tree_{membership.size()}, connect_(std::move(connect)) {}

  void Execute(const Call& call) override {
    // An all-gather of a few numbers from each member is small, however many members there are.
    const bool is_small = call.bytes() <= (1 << 20) + 256 * int64_t{tree_.size};
    if (call.kind == Call::Kind::kExchange) return Exchange(call.sends, call.receives);
    if (call.kind == Call::Kind::kBroadcast) return Broadcast(call.output, call.root);
    if (call.kind == Call::Kind::kBarrier)
      return AllReduce(at::zeros({1}, at::kInt), ReduceOp::kSum);
    if (call.kind == Call::Kind::kAllReduce && is_small) return AllReduce(call.output, call.op);
    if (call.kind == Call::Kind::kAllGather && is_small) return AllGather(call);
    if (!mesh_) mesh_ = connect_.mesh();
    mesh_->Execute(call);
  }

 private:
  // Connecting waits for the peer. All members connect to their peers in ascending order, so no
  // cycle of them can wait for each other.
  void Exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) {
    std::map<int, Call> by_peer;
    for (const auto& [messages, side] :
         {std::pair{&sends, &Call::sends}, {&receives, &Call::receives}}) {
      for (const auto& [tensor, peer] : *messages) {
        if (tensor.numel() > 0) (by_peer[peer].*side).push_back({tensor, peer > self_ ? 1 : 0});
      }
    }
    constexpr size_t kMaxAtOnce = 256;
    std::map<int, std::future<c10::intrusive_ptr<c10d::Backend>>> connecting;
    const auto finish = [&] {
      for (auto& [peer, engine] : std::exchange(connecting, {})) {
        pairs_.try_emplace(peer, engine.get(), /*on_streams=*/false);
      }
    };
    for (auto& [peer, call] : by_peer) {
      call.kind = Call::Kind::kExchange;
      if (!pairs_.contains(peer))
        connecting[peer] = std::async(std::launch::async, connect_.pair, peer);
      if (connecting.size() == kMaxAtOnce) finish();
    }
    finish();
    std::vector<C10dAdapter::Launched> launched;
    launched.reserve(by_peer.size());
    for (const auto& [peer, call] : by_peer) {
      launched.push_back(pairs_.at(peer).Launch(call, /*async=*/true));
    }
    for (const C10dAdapter::Launched& one : launched) one.Wait();
  }

  // The tensor spreads from the root along the tree's edges, upwards as well as downwards.
  void Broadcast(const at::Tensor& flat, int root) {
    std::vector<int> neighbours = tree_.ChildrenOf(self_);
    int source = self_ == root ? self_ : Tree::ParentOf(self_);
    for (const int child : neighbours) {
      if (child <= root && root < tree_.SubtreeOf(child).end) source = child;
    }
    if (self_ > 0) neighbours.push_back(Tree::ParentOf(self_));
    if (source != self_) Exchange({}, {{flat, source}});
    std::vector<Message> sends;
    for (const int neighbour : neighbours) {
      if (neighbour != source) sends.push_back({flat, neighbour});
    }
    Exchange(sends, {});
  }

  void AllReduce(const at::Tensor& flat, ReduceOp op) {
    const at::Tensor total = flat.variable_data().to(at::toOpMathType(flat.scalar_type()));
    const at::Tensor theirs = at::empty_like(total);
    for (const int child : tree_.ChildrenOf(self_)) {
      Exchange({}, {{theirs, child}});
      ReduceInto(total.data_ptr(), total.scalar_type(),
                 std::array{total.const_data_ptr(), theirs.const_data_ptr()}, total.scalar_type(),
                 total.numel(), op);
    }
    if (self_ > 0) Exchange({{total, Tree::ParentOf(self_)}}, {});
    if (self_ == 0) flat.variable_data().copy_(total);
    Broadcast(flat, 0);
  }

  void AllGather(const Call& call) {
    const auto blocks_of = [&](Range members) {
      const auto start = [&](int64_t member) {
        return std::reduce(call.output_blocks.begin(), call.output_blocks.begin() + member);
      };
      return call.output.variable_data().slice(0, start(members.begin), start(members.end));
    };
    const at::Tensor own = blocks_of({self_, self_ + 1});
    if (own.const_data_ptr() != call.input.const_data_ptr()) own.copy_(call.input.variable_data());
    std::vector<Message> below;
    for (const int child : tree_.ChildrenOf(self_)) {
      below.push_back({blocks_of(tree_.SubtreeOf(child)), child});
    }
    Exchange({}, below);
    if (self_ > 0) Exchange({{blocks_of(tree_.SubtreeOf(self_)), Tree::ParentOf(self_)}}, {});
    Broadcast(call.output, 0);
  }

  int self_;
  Tree tree_;
  SparseConnections connect_;
  std::map<int, C10dAdapter> pairs_;  // By peer.
  std::unique_ptr<Transport> mesh_;
};

}  // namespace

std::unique_ptr<Transport> MakeSparseTransport(const Membership& membership,
                                               SparseConnections connect) {
  return std::make_unique<SparseTransport>(membership, std::move(connect));
}

}  // namespace tessera
