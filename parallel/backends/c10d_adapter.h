// Turns a Call into the calls of a c10d engine, and keeps Group's promises where the engine does
// not.
#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "parallel/backend.h"

namespace tessera {

class C10dAdapter {
 public:
  struct Launched {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;  // An engine may give null ones.
    std::function<void()> finish;                       // It keeps any scratch tensors alive.

    // Once at most.
    void Wait() const;
  };

  // An engine `on_streams` is like NCCL: it matches messages by order and needs them in batches,
  // and has an all-gather and a reduce-scatter that are worth using.
  C10dAdapter(c10::intrusive_ptr<c10d::Backend> engine, bool on_streams);

  // An all-reduce that the engine cannot do exactly takes two rounds, and this waits for the first.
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
