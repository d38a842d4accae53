// Names a stretch of the calling thread's work, on a Timeline and in an NVIDIA profiler.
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
