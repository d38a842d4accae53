// Tessera's interface to the CUDA runtime. In a build without CUDA, absent.cc implements it.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>

#include "parallel/host.h"

namespace tessera::cuda {

// Finds the driver and the visible GPUs. This initializes the driver, so the process must not fork
// afterwards.
CudaFacts Probe();

// These take a GPU that Probe found.
void Bind(c10::Device device);  // Makes `device` the calling thread's current device.
std::string NameOf(c10::Device device);
int CapabilityOf(c10::Device device);  // Such as 90 for Hopper.
int64_t MemoryBytes(c10::Device device);
int64_t AllocatedBytes(c10::Device device);
int64_t PeakAllocatedBytes(c10::Device device);
void* CurrentStream(c10::Device device);  // A cudaStream_t.

// Captures the kernels that `work` launches as a CUDA graph, and returns a function that replays
// the graph on the current stream. Throws if `work` throws, or would synchronize the host with the
// device.
std::function<void()> CaptureGraph(const std::function<void()>& work, c10::Device device);

// Labels a scope of the calling thread's work in NVIDIA's profilers.
class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name) { Push(name.c_str()); }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange() { Pop(); }

 private:
  static void Push(const char* name);
  static void Pop();
};

}  // namespace tessera::cuda
