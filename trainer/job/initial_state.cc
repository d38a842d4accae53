#include "trainer/job/initial_state.h"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <map>
#include <utility>

#include "base/files.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/adapters.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/job/checkpoint_settings.h"
#include "trainer/job/run_notes.h"
#include "trainer/job/stored_model.h"
#include "trainer/job/trainable.h"
#include "trainer/optimizer/sharded_optimizer.h"
#include "trainer/optimizer/spike_detector.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

bool IsOptimizerState(const std::string& name) { return name.starts_with(kOptimizerPrefix); }

const std::string& NameInState(const std::pair<const std::string, StoredTensor>& tensor) {
  return tensor.second.renamed_from.empty() ? tensor.first : tensor.second.renamed_from;
}

// Each weight that has a moving average is replaced by it.
StoredTensors WithoutOptimizer(StoredTensors stored) {
  std::map<std::string, const StoredTensor*> by_name;
  for (const auto& tensor : stored.tensors) by_name[NameInState(tensor)] = &tensor.second;
  for (auto& tensor : stored.tensors) {
    const auto average = by_name.find(MovingAverage::NameOf(NameInState(tensor)));
    if (average == by_name.end()) continue;
    tensor.second.dtype = average->second->dtype;
    tensor.second.pieces = average->second->pieces;
  }
  std::erase_if(stored.tensors,
                [](const auto& tensor) { return IsOptimizerState(NameInState(tensor)); });
  return stored;
}

// Opens the checkpoint at `path`, or the newest one of the run there. Returns nullopt if `path`
// holds something else, such as a Hugging Face model.
absl::StatusOr<std::optional<Checkpoint>> OpenCheckpointAt(const Group& group, const fs::path& path,
                                                           bool first_rank_reads) {
  TESSERA_ASSIGN_OR_RETURN(const std::string kind, FromFirstRank(group, [&]() -> std::string {
                             if (HasPublishedWeights(path)) return "published";
                             return Exists(CheckpointsIn(path)) ? "run" : "";
                           }));
  if (kind == "published") return std::nullopt;
  TESSERA_ASSIGN_OR_RETURN(std::optional<Checkpoint> newest,
                           FindCheckpointAt(group, path, first_rank_reads));
  if (!newest && kind == "run") {
    return BadInput("There is no checkpoint in ", CheckpointsIn(path).string(), ".");
  }
  return newest;
}

// Stored weights, under the parameters' names.
struct Weights {
  absl::StatusOr<std::string> Checksum(const Group& group) const {
    return ChecksumOf(group, as_stored, initial.options.first_rank_reads);
  }

  InitialState initial;
  StoredTensors as_stored;
};

absl::Status ImportPublished(const fs::path& path, const config::Model& model,
                             const Registry& registry, ImportedWeights& weights,
                             StoredTensors& as_stored) {
  TESSERA_ASSIGN_OR_RETURN(as_stored, OpenSafetensors(path));
  weights.stored = as_stored;
  weights.config = ReadJsonObject(weights.stored.folder / kModelConfig).value_or(Json());
  return registry.ImportWeights(model, weights);
}

// The weights of a LoRA run's checkpoint get their base, which is in `base_folder` if that holds
// weights.
absl::Status OpenBorrowed(const Group& group, const Checkpoint& checkpoint,
                          const std::string& base_folder, const Registry& registry,
                          Weights& weights) {
  InitialState& initial = weights.initial;
  initial.borrowed = checkpoint;
  initial.stored = weights.as_stored = WithoutOptimizer(checkpoint.stored());
  initial.side_files = SideFilesAmong(checkpoint.notes().files);
  const auto& files = checkpoint.notes().files;
  if (files.contains(kOriginNote)) initial.origin = files.at(kOriginNote);
  initial.description = checkpoint.folder().string();
  for (const DamagedCheckpoint& damaged : checkpoint.passed_over()) {
    absl::StrAppend(&initial.description, " (passed over ", damaged.folder.string(),
                    ", which is damaged)");
  }
  if (!files.contains(kBaseNote)) return absl::OkStatus();
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  if (!notes.base.value().is_left_out) return absl::OkStatus();
  initial.base = notes.base;
  TESSERA_ASSIGN_OR_RETURN(const std::string path, FromFirstRank(group, [&] {
                             const bool has_moved =
                                 !base_folder.empty() && HasPublishedWeights(base_folder);
                             return has_moved ? base_folder : notes.base.value().path;
                           }));
  return initial.AddBase(path, notes.config.model(), registry, group);
}

absl::Status OpenWeights(const Group& group, const fs::path& path, const config::Model& model,
                         const Registry& registry, Weights& weights) {
  InitialState& initial = weights.initial;
  TESSERA_ASSIGN_OR_RETURN(const std::optional<Checkpoint> checkpoint,
                           OpenCheckpointAt(group, path, initial.options.first_rank_reads));
  if (checkpoint) {
    return OpenBorrowed(group, *checkpoint, WithHome(model.pretrained()), registry, weights);
  }
  ImportedWeights imported{.is_first_rank = group.rank() == 0};
  const bool reads = imported.is_first_rank || !initial.options.first_rank_reads;
  TESSERA_RETURN_IF_ERROR(
      Agree(group, reads ? ImportPublished(path, model, registry, imported, weights.as_stored)
                         : absl::OkStatus()));
  initial.stored = WithoutOptimizer(std::move(imported.stored));
  initial.description = path.string();
  if (imported.may_be_missing) {
    initial.options.may_be_missing =
        [of_model = imported.may_be_missing, of_config = initial.options.may_be_missing](
            const std::string& name) { return of_model(name) || (of_config && of_config(name)); };
  }
  TESSERA_ASSIGN_OR_RETURN(initial.side_files, ReadSideFiles(group, path));
  initial.origin = fs::absolute(path);
  return absl::OkStatus();
}

// The first rank's names, as only it may have opened the files.
std::set<std::string> NamesOnFirstRank(const Group& group, const StoredTensors& stored) {
  Json names = Json::array();
  for (const auto& [name, tensor] : stored.tensors) names.push_back(name);
  return Json::parse(BroadcastText(group, DumpJson(names), 0));
}

// A new run goes on with another run's adapters if it has `lora`, and otherwise merges them.
absl::Status TakeAdapters(const config::Config& config, InitialState& initial) {
  if (!initial.borrowed || AdaptedLayers(initial.stored.value()).empty()) return absl::OkStatus();
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(*initial.borrowed));
  const config::Lora& lora = notes.config.lora();
  if (!config.has_lora()) {
    initial.stored.value().UseAbsolutePaths();
    MergeAdapters(initial.stored.value(), lora.alpha() / static_cast<double>(lora.rank()));
    initial.description += ", with its adapters merged";
    initial.base.reset();
    initial.from_base.clear();
    return absl::OkStatus();
  }
  initial.has_trained_adapters = true;
  if (lora.rank() == config.lora().rank() && lora.alpha() == config.lora().alpha()) {
    return absl::OkStatus();
  }
  return BadInput("Its adapters have lora { rank: ", lora.rank(), " alpha: ", lora.alpha(),
                  " }. Set the same to go on with them, or leave lora out to merge them.");
}

// Only published weights are left out of checkpoints, as another run may prune its own.
absl::Status PinBase(const config::Config& config, const fs::path& path, const Group& group,
                     Weights& weights) {
  InitialState& initial = weights.initial;
  if (!Freezes(config) || !initial.options.rules.empty()) {
    initial.base.reset();
    initial.from_base.clear();
    return absl::OkStatus();
  }
  const bool has_merged =
      initial.borrowed && !config.has_lora() && !AdaptedLayers(initial.borrowed->stored()).empty();
  if (initial.base || has_merged) return absl::OkStatus();
  TESSERA_ASSIGN_OR_RETURN(const std::string checksum, weights.Checksum(group));
  initial.base = {.path = fs::absolute(initial.borrowed ? initial.borrowed->folder() : path),
                  .checksum = checksum,
                  .is_left_out = config.has_lora() && !initial.borrowed};
  if (initial.base->is_left_out)
    initial.from_base = NamesOnFirstRank(group, initial.stored.value());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<InitialState> InitialState::OfNewRun(const MergedConfig& config,
                                                    const Registry& registry, const Group& group) {
  const config::Init& init = config.config().init();
  const config::Model& model = config.config().model();
  const config::Fsdp& fsdp = config.config().parallelism().fsdp();
  if (model.from_scratch() && (model.pretrained().empty() || !init.from().empty())) {
    return config.Locate(
        BadInput("model.from_scratch is true, which needs model.pretrained for the config, and no "
                 "init.from."));
  }
  if (init.from().empty() && (model.pretrained().empty() || model.from_scratch())) {
    // A load_planner with no weights to load is allowed beside a save_planner, as resuming needs
    // it.
    if (!fsdp.load_planner().rules().empty() && fsdp.save_planner().rules().empty()) {
      return config.Locate(
          BadInput("fsdp.load_planner has rules, but neither init.from nor model.pretrained names "
                   "weights."));
    }
    if (init.allow_missing()) {
      return config.Locate(BadInput(
          "init.allow_missing is true, but neither init.from nor model.pretrained names weights."));
    }
    if (!model.from_scratch()) return InitialState();
    TESSERA_ASSIGN_OR_RETURN(SideFiles files, ReadSideFiles(group, WithHome(model.pretrained())));
    return InitialState{.side_files = std::move(files)};
  }
  Weights weights;
  InitialState& initial = weights.initial = {
      .options = {.rules = RulesFrom(fsdp.load_planner()),
                  .may_be_missing =
                      [any = init.allow_missing()](const std::string& name) {
                        return any || IsOptimizerState(name) || IsAdapterFactor(name);
                      },
                  .first_rank_reads = fsdp.load_monolith_rank0_only()},
      .field = init.from().empty() ? "model.pretrained: " : "init.from: ",
      .hint =
          "\nThe model's fields must fit the weights. For others, init.allow_missing "
          "starts missing ones afresh, and fsdp.load_planner renames or skips."};
  const fs::path path = WithHome(init.from().empty() ? model.pretrained() : init.from());
  absl::Status opened = OpenWeights(group, path, model, registry, weights);
  if (opened.ok()) opened = TakeAdapters(config.config(), initial);
  if (opened.ok()) opened = PinBase(config.config(), path, group, weights);
  if (!opened.ok()) return config.Locate(BadInput(initial.field, opened.message()));
  if (!init.from().empty() && !model.pretrained().empty()) {
    TESSERA_ASSIGN_OR_RETURN(initial.side_files,
                             ReadSideFiles(group, WithHome(model.pretrained())));
    initial.origin = fs::absolute(WithHome(model.pretrained()));
  }
  return std::move(initial);
}

bool HasTokenizerAt(const std::string& path) {
  const std::optional<Checkpoint> checkpoint =
      OpenCheckpointAt({}, path, /*first_rank_reads=*/false).value_or(std::nullopt);
  return HasTokenizer(checkpoint ? SideFilesAmong(checkpoint->notes().files)
                                 : ReadSideFiles({}, path).value_or(SideFiles()));
}

absl::StatusOr<StoredTensors> InitialState::OpenBase(const std::string& path,
                                                     const config::Model& model,
                                                     const Registry& registry, const Group& group) {
  const auto refuse = [&](std::string_view cause) {
    return BadInput("The run's frozen weights are not at ", path, ". ", cause, "\n",
                    base.value().HowToRestore());
  };
  Weights weights{{.options = {.first_rank_reads = options.first_rank_reads}}};
  const absl::Status opened = OpenWeights(group, path, model, registry, weights);
  if (!opened.ok()) return refuse(opened.message());
  TESSERA_ASSIGN_OR_RETURN(const std::string checksum, weights.Checksum(group));
  if (checksum != base.value().checksum) return refuse("The weights there are different ones.");
  if (origin == base.value().path) origin = fs::absolute(path);
  base.value().path = fs::absolute(path);
  weights.initial.stored.value().UseAbsolutePaths();
  return std::move(weights.initial.stored).value();
}

absl::Status InitialState::AddBase(const std::string& path, const config::Model& model,
                                   const Registry& registry, const Group& group) {
  TESSERA_ASSIGN_OR_RETURN(StoredTensors others, OpenBase(path, model, registry, group));
  StoredTensors& own = stored.value();
  std::erase_if(others.tensors,
                [&](const auto& entry) { return own.tensors.contains(entry.first); });
  from_base = NamesOnFirstRank(group, others);
  own.UseAbsolutePaths();
  own.tensors.merge(others.tensors);
  return absl::OkStatus();
}

void InitialState::StartPhase(RunPhase next) {
  phase = std::move(next);
  starts_phase = true;
  // The losses of other data say nothing about spikes.
  stored.value().tensors.erase(SpikeDetector::kStateName);
  options.may_be_extra = IsOptimizerState;
  options.may_be_missing = [others = options.may_be_missing](const std::string& name) {
    return IsOptimizerState(name) || others(name);
  };
}

absl::StatusOr<InitialState> InitialState::OfOwnRun(const Checkpoint& checkpoint,
                                                    const config::Config& config, bool resumes) {
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  const config::Fsdp& fsdp = config.parallelism().fsdp();
  const TensorRules rules = RulesFrom(fsdp.load_planner());
  InitialState initial{
      .stored = resumes ? checkpoint.stored() : WithoutOptimizer(checkpoint.stored()),
      .options = {.may_be_missing =
                      [=](const std::string& name) {
                        return Apply(rules, name).skip || (!resumes && IsOptimizerState(name));
                      },
                  .first_rank_reads = fsdp.load_monolith_rank0_only()},
      .side_files = notes.side_files,
      .resumes = resumes,
      .steps_done = notes.step,
      .position = notes.position,
      .skipped_in_a_row = notes.skipped_in_a_row,
      .phase = notes.phase,
      .description = absl::StrCat(
          resumes ? "resumed from " : "", checkpoint.folder().string(), ", after step ", notes.step,
          !resumes && notes.config.optimizer().ema_decay() > 0 ? ", as its moving average" : ""),
      .hint = "\nTo go on without a tensor that was not saved, skip it in fsdp.load_planner.",
      .origin = notes.origin,
      .base = notes.base,
      .reference_margins = notes.reference_margins};
  // Drops the rules that the run has already applied. Applying them again would undo its training,
  // or rename tensors twice.
  const TensorRules applied = RulesFrom(notes.config.parallelism().fsdp().load_planner());
  TensorRules& fresh = initial.options.rules;
  std::ranges::copy_if(rules, std::back_inserter(fresh), [&](const TensorRule& rule) {
    return std::ranges::count(applied, rule) == 0;
  });
  for (const auto& tensor : std::exchange(initial.stored->tensors, {})) {
    const RuleMatch match = Apply(fresh, tensor.first);
    const std::string& name =
        match.skip || match.name != tensor.first ? tensor.first : NameInState(tensor);
    if (Apply(fresh, name).skip && !IsOptimizerState(NameInState(tensor))) {
      return BadInput("parallelism.fsdp.load_planner would discard the trained ", name, " of ",
                      checkpoint.folder().string(),
                      ". Leave that rule out, or start a new run with init.from.");
    }
    initial.stored->tensors[name] = tensor.second;
  }
  return initial;
}

}  // namespace tessera
