#include "trainer/job/checkpoint_settings.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "parallel/bounds.h"
#include "parallel/status.h"
#include "trainer/checkpoint/directory.h"

namespace tessera {

at::ScalarType DtypeFrom(config::Dtype dtype) {
  if (dtype == config::BFLOAT16) return at::kBFloat16;
  return dtype == config::FLOAT64 ? at::kDouble : at::kFloat;
}

TensorRules RulesFrom(const config::TensorRules& planner) {
  TensorRules rules;
  for (const config::TensorRule& rule : planner.rules()) {
    rules.push_back({rule.pattern(), rule.rename(), rule.skip()});
    if (rule.has_cast()) rules.back().cast = DtypeFrom(rule.cast());
  }
  return rules;
}

absl::StatusOr<CheckpointSettings> CheckpointSettings::From(const config::Config& config) {
  const config::Checkpoint& given = config.checkpoint();
  const config::Fsdp& fsdp = config.parallelism().fsdp();
  for (const auto& [field, value] : {std::pair{"every_steps", given.every_steps()},
                                     {"keep_last", given.keep_last()},
                                     {"keep_best", given.keep_best()},
                                     {"keep_every_steps", given.keep_every_steps()}}) {
    if (value < 0) return BadInput("checkpoint.", field, " is ", value, ", but must be 0 or more.");
  }
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({{"checkpoint.every_seconds", given.every_seconds()}}));
  if (!given.enabled() && config.has_max_seconds()) {
    return BadInput(
        "max_seconds would stop a run that cannot be resumed, as checkpoint.enabled is false.");
  }
  if (!given.enabled() && given.keep_best() > 0) {
    return BadInput("checkpoint.keep_best is above 0, but checkpoint.enabled is false.");
  }
  const std::string type = absl::AsciiStrToLower(fsdp.state_dict_type());
  if (type != "sharded" && type != "full") {
    return BadInput("fsdp.state_dict_type is \"", fsdp.state_dict_type(),
                    R"(", but must be "sharded" or "full".)");
  }
  CheckpointSettings settings{.enabled = given.enabled(),
                              .background = given.background(),
                              .every_steps = given.every_steps(),
                              .keep_best = given.keep_best(),
                              .name_template = fsdp.sharded_ckpt_prefix_dir(),
                              .options = {.keep_last = given.keep_last(),
                                          .keep_every_steps = given.keep_every_steps(),
                                          .one_file = type == "full",
                                          .first_rank_reads = fsdp.load_monolith_rank0_only(),
                                          .rules = RulesFrom(fsdp.save_planner()),
                                          .lock = given.lock(),
                                          .needs_confirmation = true}};
  if (given.has_every_seconds()) settings.every_seconds = given.every_seconds();
  const std::string name = settings.NameFor(0, 0);
  if (!absl::StrContains(settings.name_template, "{batch}") ||
      name.find_first_of("{}") != std::string::npos || !IsCheckpointName(name)) {
    return BadInput("fsdp.sharded_ckpt_prefix_dir is \"", settings.name_template,
                    "\", but must be the name of one folder, in ASCII, with {batch} and perhaps "
                    "{epoch} in it, and with no .partial, .damaged or .diverged.");
  }
  return settings;
}

bool CheckpointSettings::IsDue(int64_t step) const {
  const auto divides = [step](int64_t period) { return period > 0 && step % period == 0; };
  return enabled && (divides(every_steps) || divides(options.keep_every_steps));
}

double CheckpointSettings::IntervalAfter(double stall_seconds) const {
  constexpr double kUsualSeconds = 600;
  constexpr double kMaxShare = 0.02;
  return enabled ? every_seconds.value_or(std::max(kUsualSeconds, stall_seconds / kMaxShare)) : 0;
}

std::string CheckpointSettings::NameFor(int64_t epoch, int64_t step) const {
  return absl::StrReplaceAll(name_template,
                             {{"{epoch}", absl::StrCat(epoch)}, {"{batch}", absl::StrCat(step)}});
}

}  // namespace tessera
