#include "autograd/cuda/draw.h"

#include <ATen/ATen.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "autograd/cuda/draw_kernel.h"

namespace tessera {

at::Tensor DrawOnGpu(const philox::Request& request, at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  at::Tensor values = at::empty({request.count}, at::device(device).dtype(at::kFloat));
  if (request.count > 0) {
    C10_CUDA_CHECK(
        philox::LaunchDraw(request, values.data_ptr<float>(), c10::cuda::getCurrentCUDAStream()));
  }
  return values;
}

}  // namespace tessera
