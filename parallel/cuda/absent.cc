// Implements runtime.h and nccl.h in a build without CUDA. Probe finds no GPU, so the functions
// that need one should never be called, and throw.
#include <c10/util/Exception.h>

#include "parallel/cuda/nccl.h"
#include "parallel/cuda/runtime.h"

namespace tessera::cuda {
namespace {

[[noreturn]] void Refuse() {
  TORCH_CHECK(false, "Tessera was built without CUDA. Build with --config=cuda.");
}

}  // namespace

CudaFacts Probe() { return {}; }
void Bind(c10::Device) { Refuse(); }
std::string NameOf(c10::Device) { Refuse(); }
int CapabilityOf(c10::Device) { Refuse(); }
void* CurrentStream(c10::Device) { Refuse(); }
std::function<void()> CaptureGraph(const std::function<void()>&, c10::Device) { Refuse(); }
int64_t MemoryBytes(c10::Device) { Refuse(); }
int64_t AllocatedBytes(c10::Device) { Refuse(); }
int64_t PeakAllocatedBytes(c10::Device) { Refuse(); }
void NvtxRange::Push(const char*) {}
void NvtxRange::Pop() {}

void CheckNcclHeader() { Refuse(); }
std::shared_ptr<Backend> ConnectNccl(const c10::intrusive_ptr<c10d::Store>&, const Membership&,
                                     c10::Device) {
  Refuse();
}

}  // namespace tessera::cuda
