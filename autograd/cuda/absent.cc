// launch.h in a build without CUDA.
#include <c10/util/Exception.h>

#include "autograd/cuda/launch.h"

namespace tessera::gpu {

void Launch(const Kernel&, c10::Device) {
  TORCH_CHECK(false, "Tessera was built without CUDA. Build with --config=cuda.");
}

}  // namespace tessera::gpu
