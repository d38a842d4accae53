#include "parallel/cuda/runtime.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include "absl/strings/escaping.h"

namespace tessera::cuda {
namespace {

cudaDeviceProp PropertiesOf(c10::Device device) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
  return properties;
}

}  // namespace

CudaFacts Probe() {
  CudaFacts facts{.build_version = CUDART_VERSION};
  // Without a driver this gives 0, while the count below fails as it does for an old driver.
  cudaDriverGetVersion(&facts.driver_version);
  int count = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  for (int index = 0; error == cudaSuccess && index < count; ++index) {
    cudaDeviceProp properties{};
    error = cudaGetDeviceProperties(&properties, index);
    facts.gpus.push_back(
        absl::BytesToHexString({properties.uuid.bytes, sizeof properties.uuid.bytes}));
  }
  if (error != cudaSuccess) {
    facts.gpus.clear();
    cudaGetLastError();  // Or libtorch would take it for its own.
    // A toolkit's stub of the driver is no driver.
    if (error == cudaErrorStubLibrary) facts.driver_version = 0;
    if (error != cudaErrorNoDevice) facts.error = cudaGetErrorString(error);
  }
  return facts;
}

void Bind(c10::Device device) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  // Not c10's, which may put off the choice until a context exists.
  C10_CUDA_CHECK(cudaSetDevice(device.index()));
}

std::string NameOf(c10::Device device) { return PropertiesOf(device).name; }

bool MultipliesFp8(c10::Device device) {
  const cudaDeviceProp properties = PropertiesOf(device);
  return 10 * properties.major + properties.minor >= 89;
}

int64_t MemoryBytes(c10::Device device) {
  return static_cast<int64_t>(PropertiesOf(device).totalGlobalMem);
}

// The first entry of `allocated_bytes` sums the allocator's pools.
int64_t AllocatedBytes(c10::Device device) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index()).allocated_bytes[0].current;
}

int64_t PeakAllocatedBytes(c10::Device device) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index()).allocated_bytes[0].peak;
}

void NvtxRange::Push(const char* name) { nvtxRangePushA(name); }

void NvtxRange::Pop() { nvtxRangePop(); }

}  // namespace tessera::cuda
