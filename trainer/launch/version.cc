#include "trainer/launch/version.h"

#include <torch/version.h>

#include "parallel/cuda/runtime.h"

namespace tessera {

std::string Version() { return "0.1.0 with libtorch " TORCH_VERSION; }

std::string BuiltInBackends() {
  return cuda::Probe().build_version == 0 ? "shared memory, Gloo" : "shared memory, Gloo, NCCL";
}

}  // namespace tessera
