#include "autograd/ops/gpu.h"

#include <ATen/Context.h>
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
  int64_t CudnnVersion() const override {
    return at::Context::hasCuDNN() ? at::Context::versionRuntimeCuDNN() : 0;
  }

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

}  // namespace tessera::ops
