#include "autograd/ops/gpu.h"

#include <c10/core/DeviceGuard.h>

#include <array>

#include "kernels/cuda/launch.h"
#include "parallel/cuda/runtime.h"

namespace tessera::ops {
namespace {

class CudaGpu final : public Gpu {
 public:
  int Capability(at::Device device) const override { return cuda::CapabilityOf(device); }
  int64_t MemoryBytes(at::Device device) const override { return cuda::MemoryBytes(device); }

  void Launch(const gpu::Kernel& kernel, at::Device device) const override {
    const c10::DeviceGuard guard(device);
    gpu::Launch(kernel, cuda::CurrentStream(device));
  }

  std::function<void()> Capture(const std::function<void()>& work,
                                at::Device device) const override {
    return cuda::CaptureGraph(work, device);
  }
};

const Gpu*& SlotFor(at::DeviceType type) {
  static auto gpus = [] {
    std::array<const Gpu*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> by_type{};
    by_type[static_cast<size_t>(at::kCUDA)] = new CudaGpu;
    return by_type;
  }();
  return gpus.at(static_cast<size_t>(type));
}

}  // namespace

const Gpu* Gpu::Of(at::Device device) { return SlotFor(device.type()); }

void Gpu::Register(at::DeviceType type, const Gpu* gpu) { SlotFor(type) = gpu; }

int CapabilityOf(at::Device device) {
  if (device.is_meta()) return Simulation::Current() ? Simulation::Current()->capability() : 0;
  const Gpu* const gpu = Gpu::Of(device);
  return gpu != nullptr ? gpu->Capability(device) : 0;
}

void Launch(const gpu::Kernel& kernel, std::initializer_list<at::Tensor> touched,
            const Cost& cost) {
  CheckDevices(touched);
  if (Simulation::Skips(touched, cost)) return;
  const at::Device device = touched.begin()->device();
  Gpu::Of(device)->Launch(kernel, device);
}

}  // namespace tessera::ops
