// All that Tessera asks of the CUDA runtime. In a build without CUDA, absent.cc answers.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>

#include "parallel/host.h"

namespace tessera::cuda {

// It starts the driver, so a process must not fork afterwards.
CudaFacts Probe();

// These take a GPU that Probe found.
void Bind(c10::Device device);  // Makes it the calling thread's.
std::string NameOf(c10::Device device);
int CapabilityOf(c10::Device device);  // Such as 90 for Hopper.
int64_t MemoryBytes(c10::Device device);
int64_t AllocatedBytes(c10::Device device);
int64_t PeakAllocatedBytes(c10::Device device);
void* CurrentStream(c10::Device device);  // A cudaStream_t.

// Records the launches of `work` as a CUDA graph, and returns a function that replays it on the
// current stream. It throws if `work` throws, or would make the host wait.
std::function<void()> CaptureGraph(const std::function<void()>& work, c10::Device device);

// Names a stretch of the calling thread's work in an NVIDIA profiler.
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
