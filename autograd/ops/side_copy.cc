#include "autograd/ops/side_copy.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <optional>
#include <utility>

#include "autograd/ops/gpu.h"
#include "autograd/ops/simulation.h"
#include "parallel/transfer.h"

namespace tessera {
namespace {

thread_local bool is_on_host = false;

c10::Stream CurrentStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream SideStream(at::Device device, bool to_host) {
  thread_local std::map<std::pair<int, bool>, std::optional<c10::Stream>> streams;
  std::optional<c10::Stream>& stream = streams[{device.index(), to_host}];
  if (!stream) stream = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  return *stream;
}

}  // namespace

struct SideCopy::State {
  ~State() {
    // After a failure, the device's next call fails too.
    try {
      Wait();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  // After this, the current stream may reuse the memory of either tensor.
  void Wait() {
    if (!source.defined()) return;
    if (done) done->block(CurrentStream(device));
    if (device.is_meta() && Simulation::Current()) Simulation::Current()->WaitUntil(end);
    source.reset();
  }

  at::Tensor target;
  at::Tensor source;
  at::Device device = at::kCPU;
  std::optional<c10::Event> done;
  double end = 0;  // In a simulation.
};

SideCopy::SideCopy(const at::Tensor& target, const at::Tensor& source, bool to_host,
                   const std::function<void()>& then)
    : state_(std::make_shared<State>(target, source, (to_host ? source : target).device())) {
  const at::Device device = state_->device;
  const auto run = [&] {
    target.copy_(source, /*non_blocking=*/true);
    if (then) then();
  };
  if (ops::IsCpu(device) || (device.is_meta() && Simulation::Current() == nullptr)) {
    run();
  } else if (device.is_meta()) {
    state_->end = Simulation::Current()->CopyAside(ops::BytesOf(source), to_host, run);
  } else {
    const c10::Stream side = SideStream(device, to_host);
    c10::Event ready(device.type());
    ready.record(CurrentStream(device));
    ready.block(side);
    const c10::StreamGuard on_side(side);
    run();
    state_->done.emplace(device.type()).record(side);
  }
}

SideCopy SideCopy::ToHost(const at::Tensor& x) {
  at::Tensor target;
  {
    const ops::OnHost simulated;
    target = at::empty(x.sizes(), ops::OffloadOptionsFor(x.device()).dtype(x.dtype()));
  }
  return {target, x.detach(), /*to_host=*/true, nullptr};
}

SideCopy SideCopy::ToDevice(const at::Tensor& on_host, at::Device device) {
  return Into(at::empty(on_host.sizes(), at::device(device).dtype(on_host.dtype())), on_host,
              nullptr);
}

SideCopy SideCopy::Into(const at::Tensor& on_device, const at::Tensor& on_host,
                        const std::function<void()>& then) {
  return {on_device, on_host, /*to_host=*/false, then};
}

at::Tensor SideCopy::Wait() const {
  state_->Wait();
  return state_->target;
}

at::Tensor SideCopy::WaitOnHost() const {
  if (state_->done) state_->done->synchronize();
  return Wait();
}

const at::Tensor& SideCopy::target() const { return state_->target; }

namespace ops {

at::TensorOptions OffloadOptionsFor(at::Device device) {
  return device.is_meta() ? at::device(device) : HostOptionsFor(device);
}

OnHost::OnHost(bool is_so) : was_so_(std::exchange(is_on_host, is_on_host || is_so)) {}

OnHost::~OnHost() { is_on_host = was_so_; }

bool OnHost::IsOn() { return is_on_host; }

}  // namespace ops
}  // namespace tessera
