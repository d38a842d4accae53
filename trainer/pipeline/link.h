// Sends lists of tensors between the ranks of a pipeline, while they compute.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <utility>

#include "autograd/differentiable.h"
#include "parallel/group.h"

namespace tessera {

// All ranks must start their transfers in one order. A tensor in a list may be undefined.
class Link {
 public:
  // Tensors that are on their way.
  struct Arrival {
    Tensors tensors;
    int64_t number = 0;
  };

  Link(Group group, at::Device device) : group_(std::move(group)), device_(device) {}

  // For a receiver that knows the shapes, and has `buffers` of them.
  void Send(const Tensors& tensors, int to);
  Arrival Receive(Tensors buffers, int from);

  // The shapes and dtypes go ahead, and which tensors need a gradient. They go from host to host,
  // and the receiver waits for them.
  void SendDescribed(const Tensors& tensors, int to);
  Arrival ReceiveDescribed(int from);

  Tensors Wait(Arrival arrival);
  void WaitForAll() { WaitUpTo(started_); }

 private:
  void Add(Work work);
  void WaitUpTo(int64_t number);

  Group group_;
  at::Device device_;
  std::deque<Work> works_;  // The last so many of those started.
  int64_t started_ = 0;
};

}  // namespace tessera
