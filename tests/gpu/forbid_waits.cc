#include "tests/gpu/forbid_waits.h"

#include <c10/util/Exception.h>
#ifdef TESSERA_CUDA
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace tessera {

void ForbidGpuWaits([[maybe_unused]] bool on) {
#ifdef TESSERA_CUDA
  using c10::cuda::SyncDebugMode;
  c10::cuda::warning_state().set_sync_debug_mode(on ? SyncDebugMode::L_ERROR
                                                    : SyncDebugMode::L_DISABLED);
#else
  TORCH_CHECK(false, "This build has no CUDA");
#endif
}

}  // namespace tessera
