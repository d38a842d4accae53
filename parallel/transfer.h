// Asynchronous copies between the host and a device, which do not make the host wait for the
// device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>

namespace tessera {

// Returns the options for a host tensor that is copied to or from `device`. They ask for pinned
// memory unless `device` is the CPU or the meta device.
at::TensorOptions HostOptionsFor(at::Device device);

// Starts a copy to `device`, staged through pinned memory, so `on_host` may be changed or freed at
// once. If `on_host` is already on `device`, it is returned without a copy.
at::Tensor CopyToDevice(const at::Tensor& on_host, at::Device device);

// A copy to the host that is in flight. The constructor queues it after the work already on the
// device's current stream.
class CopyToHost {
 public:
  explicit CopyToHost(const at::Tensor& tensor);

  // Returns the host tensor. Waits for the copy, but not for work that was launched after it.
  at::Tensor Wait() const;

 private:
  at::Tensor on_host_;
  std::optional<c10::Event> copied_;
};

// While this object lives, constructing a CopyToHost on the same thread throws. Waiting for such a
// copy would invalidate the capture of a CUDA graph, and libtorch does not notice that in time.
class NoCopiesToHost {
 public:
  NoCopiesToHost();
  NoCopiesToHost(const NoCopiesToHost&) = delete;
  NoCopiesToHost& operator=(const NoCopiesToHost&) = delete;
  ~NoCopiesToHost();
};

}  // namespace tessera
