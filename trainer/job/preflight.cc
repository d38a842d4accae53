#include "trainer/job/preflight.h"

#include <c10/util/accumulate.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "autograd/ops/gpu.h"
#include "base/catching.h"
#include "base/format.h"
#include "parallel/status.h"
#include "trainer/job/op_check.h"
#include "trainer/job/runner.h"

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

// The number after the word `key` in a file under /proc or /sys.
std::optional<int64_t> NumberAfter(const std::filesystem::path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string word; stream >> word;) {
    if (int64_t number = 0; word == key && stream >> number) return number;
  }
  return std::nullopt;
}

// Reads samples until it finds a target. Unless the data is faulty, the first sample has one.
bool HasTargets(const Model& model, const BatchSource& source, Range positions) {
  constexpr int64_t kMaxAtOnce = 16;
  const std::vector<LossTerm> terms = model.LossTerms();
  for (int64_t begin = positions.begin, count = 1; begin < positions.end;
       begin += std::exchange(count, std::min(2 * count, kMaxAtOnce))) {
    const absl::StatusOr<Batch> batch =
        Catching([&] { return source.Read({begin, std::min(begin + count, positions.end)}); });
    // An error is reported when the run gets to that sample, with the steps before it saved.
    if (!batch.ok() || std::ranges::any_of(terms, [&](const LossTerm& term) {
          return IsPrimary(term) && term.count(*batch) > 0;
        })) {
      return true;
    }
  }
  return false;
}

bool IsPacked(const BatchSource* source) {
  if (source == nullptr) return false;
  const absl::StatusOr<Batch> shapes = Catching([&] { return source->Read({}); });
  return shapes.ok() && shapes->contains("positions");
}

std::vector<ops::OpUse> OpsOf(const Model& model, bool is_packed) {
  std::vector<ops::OpUse> uses = model.Ops();
  std::erase_if(
      uses, [&](const ops::OpUse& use) { return is_packed && use.op == ops::Op::kLocalAttention; });
  for (const auto& module : model.modules(/*include_self=*/false)) {
    const auto* const own = dynamic_cast<const ShardedModule*>(module.get());
    for (ops::OpUse use : own != nullptr ? own->Ops() : std::vector<ops::OpUse>()) {
      if (use.op == ops::Op::kAttention && is_packed) use.op = ops::Op::kLocalAttention;
      uses.push_back(use);
    }
  }
  return uses;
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

absl::Status CheckModelFits(const Model& model, const OptimizerChoice& optimizers,
                            const Settings& settings, const World& world) {
  const DataParallelOptions& engine = settings.engine;
  if (!world.device().is_cpu()) return absl::OkStatus();
  double bytes = 0;
  for (const Parameter& parameter : ListParameters(model)) {
    const auto optimizer = optimizers.find(parameter.name);
    const size_t states =
        optimizer != optimizers.end() ? optimizer->second->StateNames().size() : 0;
    const size_t width = engine.without_master.contains(parameter.name)
                             ? at::elementSize(engine.param_dtype.value())
                             : sizeof(float);
    bytes += static_cast<double>(c10::multiply_integers(parameter.sharding.whole_shape())) *
             static_cast<double>(width + states * (settings.update.has_bfloat16_state ? 2 : 4) +
                                 (states > 0 && settings.update.ema_decay > 0 ? sizeof(float) : 0));
  }
  return CheckFits(
      bytes, world,
      !optimizers.empty() ? "model is too large: its weights and optimizer state"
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

absl::Status CheckTargets(const Model& model, const BatchSource* train,
                          const std::vector<const BatchSource*>& validation) {
  // A source may draw its targets anew in each epoch, so one short epoch without any proves
  // nothing.
  constexpr int64_t kMinSamples = 1000;
  constexpr const char* kCause =
      " has no target: its label mask hides all, or data.truncate has cut them off, or their terms "
      "of the loss have the weight 0.";
  for (const BatchSource* part : train ? train->Parts() : std::vector<const BatchSource*>()) {
    if (HasTargets(model, *part, {0, std::max(part->size(), kMinSamples)})) continue;
    return BadInput("The training data", part == train ? "" : " in " + part->Describe(), kCause);
  }
  for (const BatchSource* const set : validation) {
    if (HasTargets(model, *set, {0, set->size()})) continue;
    return BadInput("The validation data", validation.size() == 1 ? "" : " in " + set->Describe(),
                    kCause);
  }
  return absl::OkStatus();
}

absl::StatusOr<Facts> CheckKernels(World& world, const Settings& settings, const Layout& layout,
                                   const Model& model, const BatchSource* train,
                                   const std::vector<const BatchSource*>& validation) {
  if (ops::Gpu::Of(world.device()) == nullptr) return Facts();
  const int parts = layout.mesh().Size(Layout::DataAxes());
  // A job that only generates has no data.
  constexpr int64_t kPromptLength = 128;
  const BatchSource* const source = train != nullptr || validation.empty() ? train : validation[0];
  KernelNeeds needs{.uses = {{ops::Op::kRandom}},
                    .device = world.device(),
                    .dtype = settings.engine.param_dtype.value(),
                    .samples = CeilDiv(CeilDiv(settings.batch.global_size, parts),
                                       settings.batch.MicroBatches(parts)),
                    .length = source != nullptr ? source->tokens_per_sample() : kPromptLength,
                    .recomputes = train == nullptr || settings.stages.recompute_every == 1};
  const auto add = [&](const std::vector<ops::OpUse>& more) {
    needs.uses.insert(needs.uses.end(), more.begin(), more.end());
  };
  if (settings.kernels == Kernels::kFast) {
    if (train != nullptr) add(OpsOf(model, IsPacked(train)));
    if (train != nullptr && !settings.engine.cpu_offload) {
      add({{ops::Op::kAdamW}});
      if (settings.muon) add({{ops::Op::kMuon}});
    }
    if (source == nullptr) add(OpsOf(model, /*is_packed=*/false));
    for (const bool is_packed : {false, true}) {
      if ((train == nullptr || IsPacked(train) != is_packed) &&
          std::ranges::count(validation, is_packed, IsPacked) > 0) {
        add(OpsOf(model, is_packed));
      }
    }
  } else if (settings.layers.fp8) {
    add({{ops::Op::kFp8Cast}});
  }
  return SelectForms(world.Everyone(), needs);
}

}  // namespace tessera
