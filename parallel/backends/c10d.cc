#include "parallel/backends/c10d.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "parallel/backends/reduce.h"
#include "parallel/range.h"

namespace tessera {
namespace {

at::Tensor AsBytes(const at::Tensor& flat) {
  // A tensor of one element or none counts as contiguous whatever its stride.
  return flat.as_strided({flat.numel()}, {1}).view(at::kByte);
}

class C10dTransport final : public Transport {
 public:
  explicit C10dTransport(c10::intrusive_ptr<c10d::Backend> engine)
      : engine_(std::move(engine)), self_(engine_->getRank()), size_(engine_->getSize()) {}

  void Execute(const Call& call) override {
    switch (call.kind) {
      case Call::Kind::kAllReduce:
        return AllReduce(call.output, call.op);
      case Call::Kind::kAllGather:
        return AllGather(call.input, call.output, call.output_blocks);
      case Call::Kind::kReduceScatter:
        return ReduceScatter(call.input, call.input_blocks, call.output, call.op);
      case Call::Kind::kAllToAll:
        return AllToAll(call.input, call.input_blocks, call.output, call.output_blocks);
      case Call::Kind::kBroadcast: {
        std::vector<at::Tensor> tensors = {AsBytes(call.output)};
        c10d::BroadcastOptions options;
        options.rootRank = call.root;
        engine_->broadcast(tensors, options)->wait();
        return;
      }
      case Call::Kind::kExchange:
        return Exchange(call.sends, call.receives);
      case Call::Kind::kBarrier:
        engine_->barrier()->wait();
    }
  }

 private:
  void AllReduce(const at::Tensor& flat, ReduceOp op) {
    if (op == ReduceOp::kSum && flat.element_size() >= 4) {
      std::vector<at::Tensor> tensors = {flat};
      engine_->allreduce(tensors)->wait();
      return;
    }
    // The engine would round after each rank's term, and can lose a NaN in a maximum.
    const std::vector<int64_t> blocks = SplitSizes(flat.numel(), size_);
    const at::Tensor own = flat.split_with_sizes(blocks)[self_];
    ReduceScatter(flat, blocks, own, op);
    AllGather(own, flat, blocks);
  }

  // Gloo's own all-gather takes only equal blocks, and copies them twice.
  void AllGather(const at::Tensor& own, const at::Tensor& output,
                 const std::vector<int64_t>& blocks) {
    const std::vector<at::Tensor> targets = output.split_with_sizes(blocks);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size_; ++step) {
      const int peer = (self_ + step) % size_;
      sends.push_back({own, peer});
      receives.push_back({targets[peer], peer});
    }
    Exchange(sends, receives, kAllGatherTag);
    if (own.data_ptr() != targets[self_].data_ptr()) targets[self_].copy_(own);
  }

  // Gloo's own reduce-scatter is a whole all-reduce.
  void ReduceScatter(const at::Tensor& input, const std::vector<int64_t>& blocks,
                     const at::Tensor& output, ReduceOp op) {
    const at::Tensor received = at::empty({size_, output.numel()}, input.options());
    AllToAll(input, blocks, received.view(-1), std::vector<int64_t>(size_, output.numel()));
    std::vector<const void*> sources(size_);
    for (int member = 0; member < size_; ++member) sources[member] = received[member].data_ptr();
    ReduceInto(output.data_ptr(), output.scalar_type(), sources, input.scalar_type(),
               output.numel(), op);
  }

  void AllToAll(const at::Tensor& input, std::vector<int64_t> input_blocks,
                const at::Tensor& output, std::vector<int64_t> output_blocks) {
    for (int64_t& block : input_blocks) block *= input.element_size();
    for (int64_t& block : output_blocks) block *= output.element_size();
    at::Tensor input_bytes = AsBytes(input);
    at::Tensor output_bytes = AsBytes(output);
    engine_->alltoall_base(output_bytes, input_bytes, output_blocks, input_blocks)->wait();
  }

  // A send completes only once its receive is posted, so all are posted before any is waited for.
  void Exchange(const std::vector<Message>& sends, const std::vector<Message>& receives,
                int tag = 0) {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (const auto& [tensor, peer] : receives) {
      std::vector<at::Tensor> tensors = {AsBytes(tensor)};
      works.push_back(engine_->recv(tensors, peer, tag));
    }
    for (const auto& [tensor, peer] : sends) {
      std::vector<at::Tensor> tensors = {AsBytes(tensor)};
      works.push_back(engine_->send(tensors, peer, tag));
    }
    for (const auto& work : works) work->wait();
  }

  static constexpr int kAllGatherTag = 1;

  c10::intrusive_ptr<c10d::Backend> engine_;
  const int self_;
  const int size_;
};

}  // namespace

std::unique_ptr<Transport> MakeC10dTransport(c10::intrusive_ptr<c10d::Backend> engine) {
  return std::make_unique<C10dTransport>(std::move(engine));
}

}  // namespace tessera
