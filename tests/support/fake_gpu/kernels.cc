// clang-format off
#include "tests/support/fake_gpu/emulator.h"
// clang-format on

#include <variant>

// NOLINTBEGIN(bugprone-suspicious-include)
#include "kernels/cuda/adamw.cu"
#include "kernels/cuda/convolution.cu"
#include "kernels/cuda/delta_chunks.cu"
#include "kernels/cuda/delta_scan.cu"
#include "kernels/cuda/draw.cu"
#include "kernels/cuda/fp8.cu"
#include "kernels/cuda/gate.cu"
#include "kernels/cuda/line_attention.cu"
#include "kernels/cuda/muon.cu"
#include "kernels/cuda/norm.cu"
#include "kernels/cuda/rope.cu"
#include "kernels/cuda/routing.cu"
#include "kernels/cuda/softmax.cu"
#include "kernels/cuda/sums.cu"
#include "kernels/cuda/transpose.cu"
// NOLINTEND(bugprone-suspicious-include)

#include "tests/support/fake_gpu/stand_ins.h"

namespace tessera::fake_gpu {

void Emulate(const gpu::Kernel& kernel) {
  std::visit([](const auto& one) { gpu::emulated::Start(one, nullptr); }, kernel);
}

}  // namespace tessera::fake_gpu
