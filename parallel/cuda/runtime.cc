#include "parallel/cuda/runtime.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <exception>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/debugging/leak_check.h"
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
  // Without a driver this reports version 0. cudaGetDeviceCount below cannot tell a missing driver
  // from an old one.
  cudaDriverGetVersion(&facts.driver_version);
  // NCCL lets ranks share a GPU if NCCL_HOSTID says that they are on different hosts, so the
  // variable is part of a GPU's id.
  const char* const host = std::getenv("NCCL_HOSTID");
  int count = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  for (int index = 0; error == cudaSuccess && index < count; ++index) {
    cudaDeviceProp properties{};
    error = cudaGetDeviceProperties(&properties, index);
    facts.gpus.push_back(
        absl::BytesToHexString({properties.uuid.bytes, sizeof properties.uuid.bytes}) +
        (host != nullptr ? host : ""));
  }
  if (error != cudaSuccess) {
    facts.gpus.clear();
    cudaGetLastError();  // Clear the error, or libtorch would report it as its own.
    // The CUDA toolkit's stub library counts as no driver.
    if (error == cudaErrorStubLibrary) facts.driver_version = 0;
    if (error != cudaErrorNoDevice) facts.error = cudaGetErrorString(error);
  }
  return facts;
}

void Bind(c10::Device device) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  // Not c10's set_device, which may defer the choice until a context exists.
  C10_CUDA_CHECK(cudaSetDevice(device.index()));
}

std::string NameOf(c10::Device device) { return PropertiesOf(device).name; }

// Every op calls this, so it reads attributes, which is much faster than cudaGetDeviceProperties.
int CapabilityOf(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : c10::cuda::current_device();
  int major = 0;
  int minor = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index));
  return 10 * major + minor;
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

void* CurrentStream(c10::Device device) {
  return c10::cuda::getCurrentCUDAStream(device.index()).stream();
}

std::function<void()> CaptureGraph(const std::function<void()>& work, c10::Device device) {
  const c10::cuda::CUDAGuard on_device(device);
  // The graph allocates from a pool of its own, and the allocator cannot release its cached blocks
  // during a capture. So release them now.
  c10::cuda::device_synchronize();
  c10::cuda::CUDACachingAllocator::emptyCache();
  const c10::cuda::CUDAStreamGuard off_default_stream(
      c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index()));

  // In the sync debug mode set below, libtorch throws before a host synchronization can invalidate
  // the capture.
  c10::cuda::WarningState& warnings = c10::cuda::warning_state();
  const absl::Cleanup allow_waits = [&, mode = warnings.get_sync_debug_mode()] {
    warnings.set_sync_debug_mode(mode);
  };
  auto graph = std::make_unique<at::cuda::CUDAGraph>();
  const c10::MempoolId_t pool = at::cuda::graph_pool_handle();
  // Other threads, such as the one that writes checkpoints, may go on using the runtime.
  graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  warnings.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    graph->capture_end();
  } catch (...) {
    // libtorch leaves an invalidated capture half ended, with allocators that still refer to the
    // graph.
    if (!failure) failure = std::current_exception();
    absl::IgnoreLeak(graph.release());
    cudaGetLastError();
    c10::cuda::CUDACachingAllocator::endAllocateToPool(device.index(), pool);
    c10::cuda::CUDACachingAllocator::releasePool(device.index(), pool);
  }
  if (failure) std::rethrow_exception(failure);
  return [shared = std::shared_ptr(std::move(graph))] { shared->replay(); };
}

void NvtxRange::Push(const char* name) { nvtxRangePushA(name); }

void NvtxRange::Pop() { nvtxRangePop(); }

}  // namespace tessera::cuda
