// Labels a scope of the calling thread's work, both as a Span on the Timeline and as an NVTX range
// for NVIDIA's profilers.
#pragma once

#include <string>

#include "parallel/cuda/runtime.h"
#include "parallel/timeline.h"

namespace tessera {

class Phase {
 public:
  explicit Phase(const std::string& name) : span_(name), range_(name) {}

 private:
  Span span_;
  cuda::NvtxRange range_;
};

}  // namespace tessera
