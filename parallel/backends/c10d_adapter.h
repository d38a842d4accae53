// Translates a Call into calls on a c10d backend (the "engine"). Where the engine lacks one of
// Group's guarantees, such as uneven blocks or sums in float32, the adapter provides it.
#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "parallel/backend.h"

namespace tessera {

class C10dAdapter {
 public:
  struct Launched {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;  // An engine may return null works.
    // Runs after the works, and keeps any scratch tensors alive.
    std::function<void()> finish;

    // Waits for the works, then runs `finish`. Call it at most once.
    void Wait() const;
  };

  // Set `on_streams` for an engine like NCCL, which matches messages by their order, needs them
  // batched, and has an all-gather and a reduce-scatter that are worth using.
  C10dAdapter(c10::intrusive_ptr<c10d::Backend> engine, bool on_streams);

  // Starts the call. An all-reduce that the engine cannot do exactly becomes a reduce-scatter and
  // an all-gather, and Launch waits for the reduce-scatter.
  Launched Launch(const Call& call, bool async);

 private:
  template <typename Options>
  Options With() const;

  Launched AllReduce(const at::Tensor& flat, ReduceOp op);
  Launched AllGather(const at::Tensor& own, const at::Tensor& output,
                     const std::vector<int64_t>& blocks);
  Launched ReduceScatter(const at::Tensor& input, const std::vector<int64_t>& blocks,
                         const at::Tensor& output, ReduceOp op);
  Launched AllToAll(const at::Tensor& input, std::vector<int64_t> input_blocks,
                    const at::Tensor& output, std::vector<int64_t> output_blocks);
  Launched Broadcast(const at::Tensor& flat, int root);
  Launched Exchange(const std::vector<Message>& sends, const std::vector<Message>& receives,
                    int tag);

  c10::intrusive_ptr<c10d::Backend> engine_;
  bool on_streams_;
  int self_;
  int size_;
  bool async_ = true;  // Of the call being launched.
};

}  // namespace tessera
