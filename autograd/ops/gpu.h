// The interface to a GPU: a CUDA device, the tests' fake GPU, or the one the planner simulates. Use
// these functions and never is_cuda(), so that all three take the same branches.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <initializer_list>

#include "autograd/ops/launch.h"
#include "kernels/cuda/kernels.h"

namespace tessera::ops {

class Gpu {
 public:
  // Returns null unless the device is a real or fake GPU.
  static const Gpu* Of(at::Device device);
  // Registers a GPU for a device type other than CUDA. `gpu` must never be destroyed.
  static void Register(at::DeviceType type, const Gpu* gpu);

  virtual ~Gpu() = default;

  // The compute capability, such as 90 for Hopper.
  virtual int Capability(at::Device device) const = 0;
  virtual int64_t MemoryBytes(at::Device device) const = 0;
  // The version of the loaded cuDNN, such as 91501 for 9.15.1, or 0 if there is none.
  virtual int64_t CudnnVersion() const = 0;

  // Queues the kernel on the device's current stream.
  virtual void Launch(const gpu::Kernel& kernel, at::Device device) const = 0;

  // Records the launches of `work` without running them, and returns a function that replays them
  // with the same addresses. It throws if `work` throws, or would make the host wait.
  virtual std::function<void()> Capture(const std::function<void()>& work,
                                        at::Device device) const = 0;
};

// The compute capability of the device's real, fake or simulated GPU, or 0 if it has none.
int CapabilityOf(at::Device device);
// Whether the device is a CPU, or is the meta device while the planner simulates a CPU.
bool IsCpu(at::Device device);
inline bool IsOnGpu(const at::Tensor& x) { return CapabilityOf(x.device()) > 0; }

// Throws unless all defined tensors are on one device. A kernel gets only pointers, and a pointer
// to another device's memory would crash the process.
inline void CheckDevices(std::initializer_list<at::Tensor> tensors) {
  const at::Device device = tensors.begin()->device();
  for (const at::Tensor& x : tensors) {
    TORCH_CHECK(!x.defined() || x.device() == device, "An operation got tensors on both ", device,
                " and ", x.device());
  }
}

}  // namespace tessera::ops
