// draw.h in a build without CUDA.
#include "autograd/cuda/draw.h"

namespace tessera {

at::Tensor DrawOnGpu(const philox::Request&, at::Device) {
  TORCH_CHECK(false, "Tessera was built without CUDA. Build with --config=cuda.");
}

}  // namespace tessera
