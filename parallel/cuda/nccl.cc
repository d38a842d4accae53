// The only file that includes ProcessGroupNCCL.
#define USE_C10D_NCCL

#include "parallel/cuda/nccl.h"

#include <torch/csrc/cuda/nccl.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "absl/strings/str_cat.h"
#include "parallel/backends/c10d.h"

namespace tessera::cuda {

void CheckNcclHeader() {
  const uint64_t version = torch::cuda::nccl::version();
  const uint64_t major = version >> 32;
  const uint64_t minor = (version >> 16) & 0xffff;
  TORCH_CHECK(major == NCCL_MAJOR && minor == NCCL_MINOR, "libtorch was built with NCCL ", major,
              ".", minor, ", but Tessera with the nccl.h of ", NCCL_MAJOR, ".", NCCL_MINOR,
              ". Build with NCCL_INCLUDE set to the folder of the right one.");
}

std::shared_ptr<Backend> ConnectNccl(const c10::intrusive_ptr<c10d::Store>& store,
                                     const Membership& membership, c10::Device device) {
  CheckNcclHeader();
  using Nccl = c10d::ProcessGroupNCCL;
  // On a high-priority stream, a collective starts alongside the kernels that it should overlap,
  // rather than after them.
  const auto options = Nccl::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = membership.timeout;
  options->group_name = absl::StrCat(membership.name, "/", membership.Fingerprint());
  options->global_ranks_in_group.assign(membership.ranks.begin(), membership.ranks.end());
  const auto engine =
      c10::make_intrusive<Nccl>(store, membership.index, membership.size(), options);
  engine->setGroupDesc(membership.name);
  return MakeStreamBackend(engine, membership, device);
}

}  // namespace tessera::cuda
