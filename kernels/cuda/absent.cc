// Implements launch.h in a build without CUDA.
#include <stdexcept>

#include "kernels/cuda/launch.h"

namespace tessera::gpu {

void Launch(const Kernel& /*kernel*/, void* /*stream*/) {
  throw std::runtime_error("Tessera was built without CUDA. Build with --config=cuda.");
}

}  // namespace tessera::gpu
