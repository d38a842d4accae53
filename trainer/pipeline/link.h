// Asynchronous sends and receives of lists of tensors between the ranks of a pipeline.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <utility>

#include "autograd/differentiable.h"
#include "parallel/group.h"

namespace tessera {

// All ranks must start their transfers in the same global order. A tensor in a list may be
// undefined.
class Link {
 public:
  // A receive in flight. Pass it to Wait before using the tensors.
  struct Arrival {
    Tensors tensors;
    int64_t number = 0;
  };

  Link(Group group, at::Device device) : group_(std::move(group)), device_(device) {}

  // For when the receiver knows the shapes, and supplies `buffers` of those shapes.
  void Send(const Tensors& tensors, int to);
  Arrival Receive(Tensors buffers, int from);

  // For when the receiver does not know the shapes. A header with each tensor's shape, dtype and
  // requires_grad is sent first, from host to host. ReceiveDescribed blocks until the header
  // arrives.
  void SendDescribed(const Tensors& tensors, int to);
  Arrival ReceiveDescribed(int from);

  Tensors Wait(Arrival arrival);
  void WaitForAll() { WaitUpTo(started_); }

 private:
  void Add(Work work);
  void WaitUpTo(int64_t number);

  Group group_;
  at::Device device_;
  std::deque<Work> works_;  // The transfers not yet waited for, oldest first.
  int64_t started_ = 0;
};

}  // namespace tessera
