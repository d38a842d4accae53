#include "parallel/transfer.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace tessera {
namespace {

thread_local int bans = 0;

}  // namespace

at::TensorOptions HostOptionsFor(at::Device device) {
  return at::device(at::kCPU).pinned_memory(!device.is_cpu() && !device.is_meta());
}

at::Tensor CopyToDevice(const at::Tensor& on_host, at::Device device) {
  if (on_host.device() == device) return on_host;
  // libtorch reuses pinned memory only when the copies from it are done.
  const at::Tensor staged =
      at::empty(on_host.sizes(), HostOptionsFor(device).dtype(on_host.dtype())).copy_(on_host);
  return staged.to(device, /*non_blocking=*/true);
}

NoCopiesToHost::NoCopiesToHost() { ++bans; }

NoCopiesToHost::~NoCopiesToHost() { --bans; }

CopyToHost::CopyToHost(const at::Tensor& tensor) {
  TORCH_CHECK(bans == 0, "the host needs values from the device within a step.");
  on_host_ = tensor.to(at::kCPU, /*non_blocking=*/true);
  if (tensor.is_cpu() || tensor.is_meta()) return;
  const at::Device device = tensor.device();
  copied_.emplace(device.type())
      .record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

at::Tensor CopyToHost::Wait() const {
  if (copied_) copied_->synchronize();
  return on_host_;
}

}  // namespace tessera
