#include "parallel/devices.h"

#include <algorithm>
#include <map>
#include <string>

#include "parallel/status.h"

namespace tessera {
namespace {

std::string Version(int version) { return absl::StrCat(version / 1000, ".", version % 1000 / 10); }

// Whether there is a driver but CUDA failed to start. The user will then expect GPUs, although none
// was found.
bool IsBroken(const CudaFacts& cuda) { return cuda.driver_version > 0 && !cuda.error.empty(); }

std::string WhyNoGpu(const CudaFacts& cuda) {
  if (cuda.build_version == 0) return "was built without CUDA. Build with --config=cuda";
  if (cuda.driver_version == 0) return "finds no NVIDIA driver. Install one";
  if (cuda.driver_version / 1000 < cuda.build_version / 1000) {
    return absl::StrCat("has a driver for CUDA ", Version(cuda.driver_version),
                        ", too old for this build's ", Version(cuda.build_version), ". Update it",
                        cuda.driver_version / 1000 == 12 ? ", build with --config=cuda12" : "");
  }
  if (!cuda.error.empty()) {
    return absl::StrCat("cannot start CUDA: ", cuda.error, ". Check nvidia-smi");
  }
  return "sees no GPU. Check CUDA_VISIBLE_DEVICES and what the job was given";
}

}  // namespace

absl::StatusOr<DevicePlan> PlanDevices(const std::vector<Host>& hosts,
                                       const WorldOptions& options) {
  const bool names_nccl = options.backend == BackendKind::kNccl;
  if (names_nccl && (options.device == DeviceKind::kCpu || options.checked)) {
    return BadInput("parallelism.backend is NCCL, which ", options.checked
                                                               ? "parallelism.checked cannot wrap."
                                                               : "cannot serve the device CPU.");
  }
  const bool expects_gpus = std::ranges::any_of(
      hosts, [](const Host& host) { return !host.cuda.gpus.empty() || IsBroken(host.cuda); });
  if (options.device == DeviceKind::kCpu ||
      (options.device == DeviceKind::kAuto && !expects_gpus && !names_nccl)) {
    return DevicePlan();
  }

  DevicePlan plan{.nccl =
                      names_nccl || (options.backend == BackendKind::kAuto && !options.checked)};
  const char* const device = options.device == DeviceKind::kCuda ? "CUDA" : "AUTO";
  std::map<std::string, size_t> ranks_on_host;
  for (const Host& host : hosts) ++ranks_on_host[host.id];
  std::map<std::string, size_t> placed;
  std::map<std::string, size_t> first_user;  // The first rank on each GPU, by the GPU's id.
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    const CudaFacts& cuda = hosts[rank].cuda;
    if (cuda.gpus.empty()) {
      return BadInput("device is ", device, ", but rank ", rank, " ", WhyNoGpu(cuda),
                      ", or set device: CPU.");
    }
    const std::string& id = hosts[rank].id;
    const size_t index =
        (ranks_on_host[id] == 1 ? hosts[rank].local_rank : placed[id]++) % cuda.gpus.size();
    plan.gpus.push_back(static_cast<int>(index));
    const auto [user, is_first] = first_user.emplace(cuda.gpus[index], rank);
    if (is_first || !plan.nccl) continue;
    if (!options.may_share_gpus || names_nccl) {
      return BadInput("Ranks ", user->second, " and ", rank,
                      " would share a GPU, which NCCL does not allow. Start no more ranks on a "
                      "host than it has GPUs, or set parallelism.backend to GLOO, which is slow.");
    }
    plan.nccl = false;
  }
  return plan;
}

}  // namespace tessera
