#include "trainer/job/fit.h"

#include <c10/util/accumulate.h>
#include <sys/sysinfo.h>

#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "parallel/status.h"
#include "trainer/base/format.h"

namespace tessera {
namespace {

// `bytes` are the whole job's.
absl::Status CheckFits(double bytes, const World& world, std::string_view what,
                       std::string_view fix) {
  struct sysinfo host{};
  if (sysinfo(&host) != 0) return absl::OkStatus();
  const double share = bytes / world.num_hosts();
  const auto memory = static_cast<int64_t>((host.totalram + host.totalswap) * host.mem_unit);
  if (share <= static_cast<double>(memory)) return absl::OkStatus();
  return BadInput(what, " take ", absl::StrFormat("%.4g", share / (1 << 30)),
                  " GiB a host, and this one has ", FormatBytes(memory), ". ", fix);
}

// The number after the word `key` in a file of the kernel's.
std::optional<int64_t> NumberAfter(const std::filesystem::path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string word; stream >> word;) {
    if (int64_t number = 0; word == key && stream >> number) return number;
  }
  return std::nullopt;
}

}  // namespace

bool HasFreeMemory(int64_t bytes) {
  const std::optional<int64_t> kibibytes = NumberAfter("/proc/meminfo", "MemAvailable:");
  if (kibibytes && *kibibytes << 10 < bytes) return false;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // Such as "0::/job/step" in version 2, and "4:memory:/job/step" in version 1.
    const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() < 3 || (!parts[1].empty() && parts[1] != "memory")) continue;
    const bool is_unified = parts[1].empty();
    for (std::filesystem::path group = parts[2];; group = group.parent_path()) {
      const std::filesystem::path folder = "/sys/fs/cgroup/" + parts[1] + group.string();
      const std::optional<int64_t> used =
          NumberAfter(folder / "memory.stat", is_unified ? "anon" : "total_rss");
      std::ifstream limits(folder / (is_unified ? "memory.max" : "memory.limit_in_bytes"));
      if (int64_t limit = 0; used && limits >> limit && limit - *used < bytes) return false;
      if (!group.has_relative_path()) break;
    }
  }
  return true;
}

absl::Status CheckModelFits(const Model& model, const World& world, bool trains) {
  if (!world.device().is_cpu()) return absl::OkStatus();
  double bytes = 0;
  for (const Parameter& parameter : ListParameters(model)) {
    const int copies = trains && parameter.tensor.requires_grad() ? 3 : 1;  // With AdamW's moments.
    bytes += static_cast<double>(c10::multiply_integers(parameter.sharding.whole_shape())) *
             copies * sizeof(float);
  }
  return CheckFits(
      bytes, world,
      trains ? "model is too large: its weights and optimizer state"
             : "model is too large: its weights",
      "Use a smaller model or more hosts. The command plan predicts what a job takes.");
}

absl::Status CheckBatchFits(const Batch& shapes, int64_t global_size, const World& world) {
  if (world.device().is_meta()) return absl::OkStatus();
  double bytes = 0;
  for (const auto& [name, tensor] : shapes) {
    if (tensor.dim() == 0) continue;
    bytes += static_cast<double>(c10::multiply_integers(tensor.sizes().slice(1))) *
             static_cast<double>(tensor.element_size());
  }
  return CheckFits(bytes * static_cast<double>(global_size), world,
                   "data.global_batch_size is too large: a step's samples",
                   "Use fewer or shorter ones, or more hosts.");
}

}  // namespace tessera
