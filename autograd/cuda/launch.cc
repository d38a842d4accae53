#include "autograd/cuda/launch.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "autograd/cuda/start.h"

namespace tessera::gpu {

void Launch(const Kernel& kernel, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  std::visit([](const auto& one) { Start(one, c10::cuda::getCurrentCUDAStream()); }, kernel);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace tessera::gpu
