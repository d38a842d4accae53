// All that Tessera asks of the CUDA runtime. In a build without CUDA, absent.cc answers.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "parallel/host.h"

namespace tessera::cuda {

// It starts the driver, so a process must not fork afterwards.
CudaFacts Probe();

// These six take a GPU that Probe found.
void Bind(c10::Device device);  // Makes it the calling thread's.
std::string NameOf(c10::Device device);
bool MultipliesFp8(c10::Device device);
int64_t MemoryBytes(c10::Device device);
int64_t AllocatedBytes(c10::Device device);
int64_t PeakAllocatedBytes(c10::Device device);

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
