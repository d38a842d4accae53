#include "trainer/job/run_notes.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/format.h"
#include "parallel/status.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/config/messages.h"
#include "trainer/data/mixture.h"

namespace tessera {
namespace {

constexpr const char* kPosition = "position";
constexpr const char* kSkipped = "skipped_in_a_row";  // Left out if it is 0.
constexpr const char* kTokens = "tokens";  // Left out if it is the position times the length.
constexpr const char* kConfigVersion = "config_version";  // Left out for version 1.
constexpr const char* kData = "data.txt";
constexpr const char* kDataHashes = "data-hashes.txt";
constexpr const char* kReference = "reference-margins.bin";
constexpr const char* kChoices = "choices.textproto";
constexpr const char* kPhase = "phase.json";  // Left out in a run's first phase.

constexpr const char* kPhaseHint =
    " To make the change, name a new phase, as in phase: \"anneal\".";

// What a config of version 1 meant by leaving these fields out.
constexpr int64_t kCurrentConfigVersion = 2;
constexpr const char* kFormerDefaults = R"pb(
  data {
    pack: false
    validate_on_training_files: true
    olmo_label_masks: false
    follow_links: false
    check_content: false
  }
  optimizer { schedule { final_learning_rate: 0 } }
)pb";

// A stored config has every default written out, so one that lacks these fields is older than they
// are. These values do what was done then.
constexpr const char* kBeforeTheirFields = "data { alignments { reader_version: 1 } }";

// The fields, with their subfields, that a resumed run may change. The training files are compared
// by their content, and not by these fields.
constexpr auto kMayChange = std::to_array<std::string_view>({"checkpoint",
                                                             "data.alignments.validation_draws",
                                                             "data.batch_ramp",
                                                             "data.chat_template",
                                                             "data.check_content",
                                                             "data.choice_sets",
                                                             "data.files",
                                                             "data.global_batch_size",
                                                             "data.micro_batch_size",
                                                             "data.prefetch",
                                                             "data.sources",
                                                             "data.token_dtype",
                                                             "data.validate_on_training_files",
                                                             "data.validation_files",
                                                             "data.validation_sets",
                                                             "cuda_graph",
                                                             "deterministic",
                                                             "device",
                                                             "epochs",
                                                             "fp8",
                                                             "generate",
                                                             "init.allow_missing",
                                                             "kernels",
                                                             "max_seconds",
                                                             "optimizer.learning_rate",
                                                             "optimizer.max_skipped_steps",
                                                             "optimizer.schedule",
                                                             "parallelism",
                                                             "peak_flops_per_rank",
                                                             "recompute",
                                                             "steps",
                                                             "tokens",
                                                             "validate_every_steps"});

// The further fields that a new phase may change.
constexpr auto kPhaseMayChange = std::to_array<std::string_view>(
    {"data", "loss.router_z_loss_weight", "loss.z_loss_weight", "model.llama.attention_dropout",
     "model.llama.dropout", "model.llama.embedding_dropout", "model.llama.layer_overrides",
     "model.llama.moe.balance_weight", "model.llama.moe.bias_update_rate",
     "model.llama.rope_scaling", "model.llama.rope_theta", "model.llama.sliding_window",
     "model.alphafold.recycles", "model.alphafold.resolved_weight",
     "model.alphafold.violation_weight", "optimizer", "phase"});

bool IsWithin(std::string_view path, std::string_view field) {
  return path.starts_with(field) &&
         (path == field || path.find_first_of(".[", field.size()) == field.size());
}

bool MayChange(std::string_view path, Sequel sequel) {
  const auto covers = [path](std::string_view field) { return IsWithin(path, field); };
  return std::ranges::any_of(kMayChange, covers) ||
         (sequel != Sequel::kSamePhase && std::ranges::any_of(kPhaseMayChange, covers)) ||
         (sequel == Sequel::kBranch && path == "init.from");
}

std::string ConfigFileOf(const Checkpoint& checkpoint) {
  return checkpoint.folder() / absl::StrCat(kNotesPrefix, kConfigNote);
}

// The path of the run's initial weights may be left out on resuming, or spelt differently.
void ForgiveSpelling(const std::string& before, std::string& now) {
  std::error_code error;
  if (now.empty() || std::filesystem::equivalent(WithHome(before), WithHome(now), error)) {
    now = before;
  }
}

// Returns a line for each field that differs, and whose path `counts` accepts.
std::vector<std::string> ListDifferences(config::Config before, config::Config now,
                                         const std::function<bool(const std::string&)>& counts) {
  ForgiveSpelling(*before.mutable_model()->mutable_pretrained(),
                  *now.mutable_model()->mutable_pretrained());
  ForgiveSpelling(*before.mutable_init()->mutable_from(), *now.mutable_init()->mutable_from());
  std::map<std::string, std::pair<std::string, std::string>> values;
  for (const auto& [path, value] : Flatten(before)) values[path].first = value;
  for (const auto& [path, value] : Flatten(now)) values[path].second = value;
  std::vector<std::string> lines;
  for (const auto& [path, both] : values) {
    const auto shown = [](const std::string& value) { return value.empty() ? "unset" : value; };
    if (both.first == both.second || !counts(path)) continue;
    lines.push_back(
        absl::StrCat(path, " was ", shown(both.first), ", and is now ", shown(both.second)));
  }
  return lines;
}

std::string Indented(const std::vector<std::string>& lines) {
  return "\n  " + absl::StrJoin(lines, "\n  ");
}

absl::Status CannotResume(const Checkpoint& checkpoint, const std::vector<std::string>& differences,
                          std::string_view fix) {
  return BadInput("Cannot resume from ", checkpoint.folder().string(),
                  ", as the run would change:", std::string_view(Indented(differences)), "\n", fix,
                  " To start a new run, use another --out; init.from can give it these weights.");
}

}  // namespace

absl::StatusOr<RunNotes> RunNotes::Of(const Checkpoint& checkpoint) {
  const auto& [step, counters, files] = checkpoint.notes();
  if (!counters.contains(kPosition) || !files.contains(kConfigNote) || !files.contains(kData)) {
    return BadInput(checkpoint.folder().string(),
                    " was not written by the trainer. init.from can take its weights.");
  }
  MergedConfig config;
  TESSERA_RETURN_IF_ERROR(config.MergeText(kBeforeTheirFields, ConfigFileOf(checkpoint)));
  if (!counters.contains(kConfigVersion)) {
    TESSERA_RETURN_IF_ERROR(config.MergeText(kFormerDefaults, ConfigFileOf(checkpoint)));
  }
  TESSERA_RETURN_IF_ERROR(config.MergeText(files.at(kConfigNote), ConfigFileOf(checkpoint)));
  config::Config stored = config.config();
  WriteOutDefaults(stored);
  const auto note = [&files](const char* name) {
    return files.contains(name) ? files.at(name) : "";
  };
  std::optional<Base> base;
  if (files.contains(kBaseNote)) {
    TESSERA_ASSIGN_OR_RETURN(base, Base::Parse(files.at(kBaseNote), kBaseNote));
  }
  RunPhase phase;
  if (files.contains(kPhase)) {
    TESSERA_ASSIGN_OR_RETURN(phase, RunPhase::Parse(files.at(kPhase), kPhase));
  }
  const int64_t tokens = counters.contains(kTokens)
                             ? counters.at(kTokens)
                             : counters.at(kPosition) * stored.data().sequence_length();
  return RunNotes{step,
                  counters.at(kPosition),
                  std::move(stored),
                  files.at(kData),
                  SideFilesAmong(files),
                  counters.contains(kSkipped) ? counters.at(kSkipped) : 0,
                  note(kDataHashes),
                  !counters.contains(kConfigVersion),
                  note(kOriginNote),
                  std::move(base),
                  note(kReference),
                  note(kChoices),
                  tokens,
                  std::move(phase)};
}

CheckpointNotes RunNotes::ToNotes() const {
  CheckpointNotes notes{step, {{kPosition, position}}, side_files};
  if (!has_former_defaults) notes.counters[kConfigVersion] = kCurrentConfigVersion;
  if (skipped_in_a_row > 0) notes.counters[kSkipped] = skipped_in_a_row;
  if (tokens != position * config.data().sequence_length()) notes.counters[kTokens] = tokens;
  if (!phase.earlier.empty()) notes.files[kPhase] = phase.ToText();
  notes.files[kConfigNote] = ToText(config);
  notes.files[kData] = data;
  if (!origin.empty()) notes.files[kOriginNote] = origin;
  if (!data_hashes.empty()) notes.files[kDataHashes] = data_hashes;
  if (base) notes.files[kBaseNote] = base->ToText();
  if (!reference_margins.empty()) notes.files[kReference] = reference_margins;
  if (!choices.empty()) notes.files[kChoices] = choices;
  return notes;
}

absl::StatusOr<RunPhase> PhaseAfter(const RunNotes& notes, const std::string& name) {
  if (std::ranges::count(notes.phase.earlier, name) > 0) {
    return BadInput("phase is \"", name, "\", but the run has gone on from there to \"",
                    notes.config.phase(), "\". Give that phase's config, or a new name.");
  }
  std::vector<double> weights;
  for (const config::Source& source : notes.config.data().sources()) {
    if (source.has_weight() && !notes.config.data().has_custom())
      weights.push_back(source.weight());
  }
  if (weights.empty()) weights.push_back(1);
  RunPhase next =
      notes.phase.EndedAt(notes.position, SplitIdentity(notes.data, weights.size()), weights);
  next.step = notes.step;
  next.tokens = notes.tokens;
  next.earlier.push_back(notes.config.phase());
  return next;
}

absl::Status AddResumedFields(MergedConfig& config, const Checkpoint& checkpoint,
                              const Registry& registry) {
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  if (const config::Config& given = config.config(); !given.phase().empty()) {
    config::Config base = notes.config;
    base.clear_max_seconds();
    if (!given.data().files().empty() || !given.data().sources().empty()) {
      base.mutable_data()->clear_files();
      base.mutable_data()->clear_sources();
    }
    registry.AdaptConfig(given.model(), *base.mutable_model());
    config.MergeUnder(std::move(base), ConfigFileOf(checkpoint));
    return absl::OkStatus();
  }
  MergedConfig kept;
  TESSERA_RETURN_IF_ERROR(kept.MergeText(kBeforeTheirFields, "the former defaults"));
  if (notes.has_former_defaults) {
    TESSERA_RETURN_IF_ERROR(kept.MergeText(kFormerDefaults, "the former defaults"));
  }
  std::map<std::string, std::string> stored = Flatten(notes.config);
  for (const auto& [path, value] : Flatten(kept.config())) {
    if (stored[path] != value) kept.Clear(path);
  }
  TESSERA_RETURN_IF_ERROR(kept.MergeText(notes.choices, ConfigFileOf(checkpoint)));
  if (config.config().parallelism().fsdp().has_mixed_precision()) {
    kept.Clear("parallelism.data.param_dtype");
  }
  config::Config base = kept.config();
  if (TakesStoredModel(config.config(), notes)) *base.mutable_model() = notes.config.model();
  config.MergeUnder(std::move(base), ConfigFileOf(checkpoint));
  return absl::OkStatus();
}

bool TakesStoredModel(const config::Config& config, const RunNotes& notes) {
  return !config.init().from().empty() || !config.phase().empty() || notes.base ||
         notes.config.model().has_revision();
}

absl::StatusOr<std::vector<std::string>> ListChanges(const Checkpoint& checkpoint,
                                                     const config::Config& config,
                                                     const Registry& registry, Sequel sequel) {
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  // The run may be older than some of the model's fields.
  const config::Config before = registry.WithDefaults(notes.config);
  const config::Config now = registry.WithDefaults(config);
  const auto refused_in = [&](Sequel kind) {
    return ListDifferences(before, now,
                           [&](const std::string& path) { return !MayChange(path, kind); });
  };
  const std::vector<std::string> refused = refused_in(sequel);
  if (refused.empty()) return ListDifferences(before, now, [](const auto&) { return true; });
  return CannotResume(
      checkpoint, refused,
      absl::StrCat("To go on as before, give --config=", ShellWord(ConfigFileOf(checkpoint)), ".",
                   refused_in(Sequel::kNewPhase).empty() ? kPhaseHint : ""));
}

absl::Status CheckSameData(const Checkpoint& checkpoint, const std::string& identity) {
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  if (notes.data == identity) return absl::OkStatus();
  return CannotResume(
      checkpoint, {"data.files or data.sources had " + notes.data, "and now has " + identity},
      absl::StrCat("The files may move, but their tokens, order and weights must stay.",
                   kPhaseHint));
}

absl::StatusOr<MergedConfig> OverConfigOf(const Checkpoint& checkpoint, MergedConfig config,
                                          const Registry& registry) {
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  const config::Parallelism& parallelism = notes.config.parallelism();
  config::Config base;
  *base.mutable_model() = notes.config.model();
  *base.mutable_data() = notes.config.data();
  *base.mutable_loss() = notes.config.loss();
  *base.mutable_generate() = notes.config.generate();
  *base.mutable_optimizer()->mutable_groups() = notes.config.optimizer().groups();
  if (notes.config.has_lora()) *base.mutable_lora() = notes.config.lora();
  base.set_seed(notes.config.seed());
  if (!config.config().has_fp8()) *base.mutable_fp8() = notes.config.fp8();
  const config::Parallelism& now = config.config().parallelism();
  if (!now.data().has_param_dtype() && !now.fsdp().has_mixed_precision()) {
    const bool is_mixed = parallelism.fsdp().mixed_precision() != config::Fsdp::FULL &&
                          !parallelism.data().has_param_dtype();
    base.mutable_parallelism()->mutable_data()->set_param_dtype(
        is_mixed ? config::BFLOAT16 : parallelism.data().param_dtype());
  }
  *base.mutable_parallelism()->mutable_fsdp()->mutable_load_planner() =
      parallelism.fsdp().load_planner();
  config.MergeUnder(std::move(base), ConfigFileOf(checkpoint));
  const std::vector<std::string> differences = ListDifferences(
      registry.WithDefaults(notes.config), registry.WithDefaults(config.config()),
      [](const std::string& path) {
        return IsWithin(path, "lora") || (IsWithin(path, "model") && !path.ends_with("dropout") &&
                                          !path.ends_with("recycles"));
      });
  if (differences.empty()) return config;
  return BadInput(checkpoint.folder().string(),
                  " is of another model:", std::string_view(Indented(differences)),
                  "\nLeave these fields out: the checkpoint has them.");
}

}  // namespace tessera
