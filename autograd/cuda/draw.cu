#include "autograd/cuda/pack.h"
#include "autograd/cuda/start.h"

namespace tessera::gpu {
namespace {

__global__ void DrawKernel(Draw k) {
  if (const int64_t i = ThreadNumber(); i < k.request.count) k.values[i] = k.request.ValueAt(i);
}

}  // namespace

void Start(const Draw& kernel, cudaStream_t stream) {
  Run(DrawKernel, kernel.request.count, stream, kernel);
}

}  // namespace tessera::gpu
