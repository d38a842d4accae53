// Copies to and from a device that do not make the host wait for it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>

namespace tessera {

// For a tensor on the host that the device is to copy to or from: in pinned memory, if that helps.
at::TensorOptions HostOptionsFor(at::Device device);

// Through pinned memory. `on_host` may be changed or dropped at once.
at::Tensor CopyToDevice(const at::Tensor& on_host, at::Device device);

// A copy to the host that is on its way, behind the device's work so far.
class CopyToHost {
 public:
  explicit CopyToHost(const at::Tensor& tensor);

  // Waits for that copy, but not for work that was launched after it.
  at::Tensor Wait() const;

 private:
  at::Tensor on_host_;
  std::optional<c10::Event> copied_;
};

// While one lives, a CopyToHost on the calling thread throws. Waiting for one would spoil the
// capture of a graph, and libtorch does not notice that in time.
class NoCopiesToHost {
 public:
  NoCopiesToHost();
  NoCopiesToHost(const NoCopiesToHost&) = delete;
  NoCopiesToHost& operator=(const NoCopiesToHost&) = delete;
  ~NoCopiesToHost();
};

}  // namespace tessera
