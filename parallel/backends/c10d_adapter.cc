#include "parallel/backends/c10d_adapter.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <utility>

#include "parallel/range.h"

namespace tessera {
namespace {

using Launched = C10dAdapter::Launched;

constexpr int kMessageTag = 0;
constexpr int kAllGatherTag = 1;

bool AreEqual(const std::vector<int64_t>& blocks) {
  return std::ranges::count(blocks, blocks[0]) == std::ssize(blocks);
}

// Whether the engine's own reduction keeps Group's guarantees. An engine rounds a sum narrower than
// float32 after each rank's term, and can lose a NaN in a maximum.
bool EngineIsExact(const at::Tensor& result, ReduceOp op) {
  return (op == ReduceOp::kSum || !result.is_floating_point()) && result.element_size() >= 4;
}

// Reduces [ranks, elements] to [elements].
void ReduceRows(const at::Tensor& rows, ReduceOp op, at::Tensor output) {
  if (op != ReduceOp::kSum) {
    output.copy_(op == ReduceOp::kMax ? rows.amax(0) : rows.amin(0));
  } else if (const at::ScalarType wide = at::toOpMathType(output.scalar_type());
             wide == output.scalar_type()) {
    at::sum_out(output, rows, 0, /*keepdim=*/false, wide);
  } else {
    output.copy_(rows.sum(0, /*keepdim=*/false, wide));
  }
}

}  // namespace

void C10dAdapter::Launched::Wait() const {
  for (const auto& work : works) {
    if (work) work->wait();
  }
  if (finish) finish();
}

C10dAdapter::C10dAdapter(c10::intrusive_ptr<c10d::Backend> engine, bool on_streams)
    : engine_(std::move(engine)),
      on_streams_(on_streams),
      self_(engine_->getRank()),
      size_(engine_->getSize()) {}

template <typename Options>
Options C10dAdapter::With() const {
  Options options;
  options.asyncOp = async_;
  return options;
}

Launched C10dAdapter::Launch(const Call& call, bool async) {
  async_ = async;
  switch (call.kind) {
    case Call::Kind::kAllReduce:
      return AllReduce(call.output, call.op);
    case Call::Kind::kAllGather:
      return AllGather(call.input, call.output, call.output_blocks);
    case Call::Kind::kReduceScatter:
      return ReduceScatter(call.input, call.input_blocks, call.output, call.op);
    case Call::Kind::kAllToAll:
      return AllToAll(call.input, call.input_blocks, call.output, call.output_blocks);
    case Call::Kind::kBroadcast:
      return Broadcast(call.output, call.root);
    case Call::Kind::kExchange:
      return Exchange(call.sends, call.receives, kMessageTag);
    case Call::Kind::kBarrier:
      break;
  }
  return {{engine_->barrier(With<c10d::BarrierOptions>())}};
}

Launched C10dAdapter::AllReduce(const at::Tensor& flat, ReduceOp op) {
  if (flat.numel() == 0) return {};
  if (EngineIsExact(flat, op)) {
    std::vector<at::Tensor> tensors = {flat};
    auto options = With<c10d::AllreduceOptions>();
    if (op != ReduceOp::kSum) {
      options.reduceOp = op == ReduceOp::kMax ? c10d::ReduceOp::MAX : c10d::ReduceOp::MIN;
    }
    return {{engine_->allreduce(tensors, options)}};
  }
  const std::vector<int64_t> blocks = SplitSizes(flat.numel(), size_);
  const at::Tensor own = flat.split_with_sizes(blocks)[self_].variable_data();
  ReduceScatter(flat, blocks, own, op).Wait();
  return AllGather(own, flat, blocks);
}

// Uses point-to-point messages, except for equal blocks on NCCL. Gloo's own all-gather copies every
// block twice.
Launched C10dAdapter::AllGather(const at::Tensor& own, const at::Tensor& output,
                                const std::vector<int64_t>& blocks) {
  if (output.numel() == 0) return {};
  if (on_streams_ && AreEqual(blocks)) {
    at::Tensor input_bytes = AsBytes(own);
    at::Tensor output_bytes = AsBytes(output);
    return {{engine_->_allgather_base(output_bytes, input_bytes, With<c10d::AllgatherOptions>())}};
  }
  const std::vector<at::Tensor> targets = output.split_with_sizes(blocks);
  if (own.data_ptr() != targets[self_].data_ptr()) targets[self_].variable_data().copy_(own);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int step = 1; step < size_; ++step) {
    const int peer = (self_ + step) % size_;
    sends.push_back({own, peer});
    receives.push_back({targets[peer], peer});
  }
  return Exchange(sends, receives, kAllGatherTag);
}

// Uses an all-to-all and a local reduction, except where NCCL's reduce-scatter is exact and the
// blocks are equal. Gloo's own reduce-scatter is a whole all-reduce.
Launched C10dAdapter::ReduceScatter(const at::Tensor& input, const std::vector<int64_t>& blocks,
                                    const at::Tensor& output, ReduceOp op) {
  if (input.numel() == 0) return {};
  if (on_streams_ && AreEqual(blocks) && op == ReduceOp::kSum && EngineIsExact(output, op)) {
    at::Tensor widened = input.to(output.dtype());
    at::Tensor result = output;
    return {{engine_->_reduce_scatter_base(result, widened, With<c10d::ReduceScatterOptions>())},
            [widened] {}};
  }
  const at::Tensor rows = at::empty({size_, output.numel()}, input.options());
  Launched launched =
      AllToAll(input, blocks, rows.view(-1), std::vector<int64_t>(size_, output.numel()));
  launched.finish = [rows, op, output] { ReduceRows(rows, op, output); };
  return launched;
}

Launched C10dAdapter::AllToAll(const at::Tensor& input, std::vector<int64_t> input_blocks,
                               const at::Tensor& output, std::vector<int64_t> output_blocks) {
  for (int64_t& block : input_blocks) block *= input.element_size();
  for (int64_t& block : output_blocks) block *= output.element_size();
  at::Tensor input_bytes = AsBytes(input);
  at::Tensor output_bytes = AsBytes(output);
  return {{engine_->alltoall_base(output_bytes, input_bytes, output_blocks, input_blocks,
                                  With<c10d::AllToAllOptions>())}};
}

Launched C10dAdapter::Broadcast(const at::Tensor& flat, int root) {
  if (flat.numel() == 0) return {};
  std::vector<at::Tensor> tensors = {AsBytes(flat)};
  auto options = With<c10d::BroadcastOptions>();
  options.rootRank = root;
  return {{engine_->broadcast(tensors, options)}};
}

// A send completes only once its receive is posted, so all messages are posted before any is waited
// for. Even a single message is sent as a batch, because NCCL uses a different communicator for an
// unbatched message than for a batch.
Launched C10dAdapter::Exchange(const std::vector<Message>& sends,
                               const std::vector<Message>& receives, int tag) {
  Launched launched;
  const auto post = [&](const std::vector<Message>& messages, auto direction) {
    for (const auto& [tensor, peer] : messages) {
      // NOLINTNEXTLINE(misc-const-correctness): the engine takes it by reference.
      std::vector<at::Tensor> tensors = {AsBytes(tensor)};
      if (tensor.numel() > 0) launched.works.push_back((*engine_.*direction)(tensors, peer, tag));
    }
  };
  if (on_streams_) engine_->startCoalescing();
  post(receives, &c10d::Backend::recv);
  post(sends, &c10d::Backend::send);
  if (on_streams_) launched.works = {engine_->endCoalescing()};
  return launched;
}

}  // namespace tessera
