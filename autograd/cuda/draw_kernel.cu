#include <algorithm>

#include "autograd/cuda/draw_kernel.h"

namespace tessera::philox {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 1 << 16;

__global__ void DrawKernel(Request request, float* values) {
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < request.count; i += threads) {
    values[i] = request.ValueAt(i);
  }
}

}  // namespace

cudaError_t LaunchDraw(const Request& request, float* values, cudaStream_t stream) {
  const auto blocks =
      static_cast<unsigned>(std::min((request.count + kThreads - 1) / kThreads, kMostBlocks));
  DrawKernel<<<blocks, kThreads, 0, stream>>>(request, values);
  return cudaGetLastError();
}

}  // namespace tessera::philox
