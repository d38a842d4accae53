#include "kernels/cuda/launch.h"

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "kernels/cuda/start.h"

namespace tessera::gpu {

void Launch(const Kernel& kernel, void* stream) {
  std::visit([stream](const auto& one) { native::Start(one, stream); }, kernel);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("A kernel did not start: ") + cudaGetErrorString(error));
  }
}

}  // namespace tessera::gpu
