// Copies between a GPU and its host that overlap the GPU's computation. Each direction has a stream
// of its own. On a CPU they are plain copies.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace tessera {

// A copy in flight. It starts after the work that is already on the current stream, and keeps its
// source alive until it is waited for. The last copy of this object to go waits, if none has.
class SideCopy {
 public:
  static SideCopy ToHost(const at::Tensor& x);
  static SideCopy ToDevice(const at::Tensor& on_host, at::Device device);
  // `then` queues work that follows the copy, and need not wait for the current stream.
  static SideCopy Into(const at::Tensor& on_device, const at::Tensor& on_host,
                       const std::function<void()>& then);

  // Both return the target. Wait holds up the current stream, and WaitOnHost this thread as well.
  at::Tensor Wait() const;
  at::Tensor WaitOnHost() const;
  // The target of a copy to the host may be the source of one back without a wait on the host.
  const at::Tensor& target() const;

 private:
  struct State;

  SideCopy(const at::Tensor& target, const at::Tensor& source, bool to_host,
           const std::function<void()>& then);

  std::shared_ptr<State> state_;
};

namespace ops {

// As HostOptionsFor of parallel/transfer.h, but the planner's host tensors have no storage either.
at::TensorOptions OffloadOptionsFor(at::Device device);

// Tells the planner that the host does the work in this guard's scope, and has what it allocates.
class OnHost {
 public:
  explicit OnHost(bool is_so = true);
  OnHost(const OnHost&) = delete;
  OnHost& operator=(const OnHost&) = delete;
  ~OnHost();

  static bool IsOn();

 private:
  bool was_so_;
};

}  // namespace ops
}  // namespace tessera
