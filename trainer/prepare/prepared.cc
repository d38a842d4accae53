#include "trainer/prepare/prepared.h"

#include <functional>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/job/run_notes.h"
#include "trainer/job/stored_model.h"
#include "trainer/prepare/hub.h"
#include "trainer/prepare/model_sources.h"

namespace tessera {
namespace {

using Purpose = Job::Purpose;

absl::StatusOr<DataSummary> AddData(World& world, const TokenizeOptions& options,
                                    Prepared& prepared) {
  absl::StatusOr<DataSummary> data =
      TokenizeData(world, *prepared.config.mutable_config().mutable_data(),
                   prepared.initial.side_files, options);
  if (!data.ok()) return prepared.config.Locate(data.status());
  if (!data->tokenized.empty()) prepared.facts.emplace_back("Tokenized", data->tokenized);
  if (!data->example.empty()) prepared.facts.emplace_back("Example", data->example);
  prepared.has_chats = data->longest_example > 0;
  return data;
}

// The first rank chooses for all. Returns the choice as a textproto.
absl::StatusOr<std::string> Choose(const Group& everyone, const std::string& what,
                                   const std::function<absl::StatusOr<config::Config>()>& choose,
                                   Prepared& prepared) {
  const auto as_text = [&]() -> absl::StatusOr<std::string> {
    TESSERA_ASSIGN_OR_RETURN(const config::Config chosen, choose());
    return ToText(chosen);
  };
  absl::StatusOr<std::string> text = FromFirstRank(everyone, as_text);
  if (!text.ok()) return prepared.config.Locate(text.status());
  TESSERA_RETURN_IF_ERROR(prepared.config.MergeText(*text, "the trainer's choice"));
  const std::vector<std::string> words =
      absl::StrSplit(*text, absl::ByAnyChar(" \n"), absl::SkipEmpty());
  if (!words.empty()) prepared.facts.emplace_back(what, absl::StrJoin(words, " "));
  return text;
}

absl::Status FitInMemory(const Group& everyone, const Registry& registry, const Machines& machines,
                         Prepared& prepared) {
  const auto choose = [&] {
    config::Config config = prepared.config.config();
    if (prepared.has_chats && !config.data().has_pack()) config.mutable_data()->set_pack(true);
    config.mutable_checkpoint()->clear_keep_best();  // The planner opens no validation data.
    config.clear_validate_every_steps();
    return ChooseMemorySettings(config, registry, machines);
  };
  return Choose(everyone, "To fit", choose, prepared).status();
}

bool IsFineTuningOnFirstRank(const Group& everyone, const config::Config& config) {
  return !FromFirstRank(everyone, [&] { return IsFineTuning(config) ? "yes" : ""; })
              .value()
              .empty();
}

}  // namespace

absl::StatusOr<Prepared> Prepared::NewRun(const MergedConfig& config, const Registry& registry,
                                          World& world, Purpose purpose,
                                          const std::optional<Machines>& planned) {
  const Group everyone = world.Everyone();
  const bool fine_tunes = IsFineTuningOnFirstRank(everyone, config.config());
  Prepared prepared{config, config.config()};
  TESSERA_ASSIGN_OR_RETURN(
      prepared.initial, OpenModel(prepared.config, registry, world, /*plans=*/planned.has_value()));
  if (purpose == Purpose::kInfer) return prepared;
  TESSERA_ASSIGN_OR_RETURN(const DataSummary data,
                           AddData(world, {.trains = purpose == Purpose::kTrain}, prepared));
  if (!fine_tunes) return prepared;

  TESSERA_ASSIGN_OR_RETURN(const Machines machines, planned ? *planned : Machines::Of(world));
  const auto choose = [&] {
    return ChooseRecipe(prepared.config.config(), registry, data, machines);
  };
  TESSERA_ASSIGN_OR_RETURN(prepared.choices, Choose(everyone, "Chosen", choose, prepared));
  // An adapter's folder has supplied the rest of `lora`.
  if (const config::Lora& lora = prepared.config.config().lora();
      Flatten(lora) != Flatten(config.config().lora()) ||
      prepared.config.config().has_lora() != config.config().has_lora()) {
    absl::StrAppend(&prepared.choices, "lora {\n", ToText(lora), "}\n");
  }
  TESSERA_RETURN_IF_ERROR(FitInMemory(everyone, registry, machines, prepared));
  return prepared;
}

absl::StatusOr<Prepared> Prepared::OwnRun(const Checkpoint& checkpoint, MergedConfig config,
                                          const Registry& registry, World& world, Purpose purpose,
                                          bool branches) {
  const Group everyone = world.Everyone();
  const bool resumes = purpose == Purpose::kTrain;
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  const std::string moved_base = TakeMovedBase(everyone, notes, config);
  if (!IsCommit(config.config().model().revision())) config.Clear("model.revision");
  if (resumes) {
    TESSERA_RETURN_IF_ERROR(AddResumedFields(config, checkpoint, registry));
    if (!TakesStoredModel(config.config(), notes)) {
      TESSERA_RETURN_IF_ERROR(AddStoredModelFields(config, registry, everyone));
    }
  } else {
    TESSERA_ASSIGN_OR_RETURN(config, OverConfigOf(checkpoint, config, registry));
  }
  Prepared prepared{.config = config, .given = config.config(), .choices = notes.choices};
  const std::string& phase = prepared.given.phase();
  Sequel sequel = branches ? Sequel::kBranch : Sequel::kSamePhase;
  if (!branches && !phase.empty() && phase != notes.config.phase()) sequel = Sequel::kNewPhase;
  // Before any long work, although the settings that are chosen below are still missing.
  if (resumes) {
    TESSERA_RETURN_IF_ERROR(
        Agree(everyone, ListChanges(checkpoint, prepared.given, registry, sequel).status()));
  }
  TESSERA_ASSIGN_OR_RETURN(prepared.initial,
                           InitialState::OfOwnRun(checkpoint, config.config(), resumes));
  if (sequel != Sequel::kSamePhase) {
    absl::StatusOr<RunPhase> next = PhaseAfter(notes, phase);
    if (!next.ok()) return config.Locate(next.status());
    prepared.initial.StartPhase(*std::move(next));
  }
  if (InitialState& initial = prepared.initial; initial.base && initial.base->is_left_out) {
    TESSERA_ASSIGN_OR_RETURN(const std::string path, FindBase(world, initial, moved_base));
    TESSERA_RETURN_IF_ERROR(initial.AddBase(path, notes.config.model(), registry, everyone));
  }
  if (purpose == Purpose::kInfer) return prepared;
  TESSERA_RETURN_IF_ERROR(
      AddData(world, {.trains = resumes, .is_own_run = true}, prepared).status());
  if (!resumes) return prepared;
  if (IsFineTuningOnFirstRank(everyone, prepared.given)) {
    TESSERA_ASSIGN_OR_RETURN(const Machines machines, Machines::Of(world));
    TESSERA_RETURN_IF_ERROR(FitInMemory(everyone, registry, machines, prepared));
  }
  TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> changes,
                           ListChanges(checkpoint, prepared.Recorded(), registry, sequel));
  for (const std::string& change : changes) prepared.facts.emplace_back("Changed", change);
  return prepared;
}

config::Config Prepared::Recorded() const {
  config::Config recorded = config.config();
  config::Data& data = *recorded.mutable_data();
  *data.mutable_files() = given.data().files();
  *data.mutable_sources() = given.data().sources();
  *data.mutable_validation_files() = given.data().validation_files();
  *data.mutable_validation_sets() = given.data().validation_sets();
  *data.mutable_choice_sets() = given.data().choice_sets();
  *recorded.mutable_init() = given.init();
  recorded.mutable_model()->clear_pretrained();
  if (given.model().has_pretrained()) {
    recorded.mutable_model()->set_pretrained(given.model().pretrained());
  }
  return recorded;
}

}  // namespace tessera
