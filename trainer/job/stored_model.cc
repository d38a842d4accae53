#include "trainer/job/stored_model.h"

#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "base/files.h"
#include "base/json.h"
#include "base/name_patterns.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/directory.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/job/run_notes.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A model's config, and the file that it came from. If `model` has no kind set, none was found.
struct StoredModel {
  config::Model model;
  std::string file;
};

fs::path CheckpointsAt(const fs::path& path) {
  return Exists(CheckpointsIn(path)) ? CheckpointsIn(path) : path;
}

absl::StatusOr<StoredModel> OfPretrained(const fs::path& folder, const config::Model& given,
                                         const Registry& registry) {
  if (std::error_code error; !fs::is_directory(folder, error)) {
    return BadInput("model.pretrained: There is no folder ", folder.string(),
                    ". A model on the Hugging Face Hub is named OWNER/NAME.");
  }
  if ((Manifest::IsIn(folder) || Exists(CheckpointsIn(folder))) && !Exists(folder / kModelConfig)) {
    return BadInput("model.pretrained: ", folder.string(),
                    " is Tessera's own. Export it first, or name it in init.from.");
  }
  const absl::StatusOr<Json> json = ReadJsonObject(folder / kModelConfig);
  if (!json.ok()) return BadInput("model.pretrained: ", json.status().message());
  StoredModel stored{.file = folder / kModelConfig};
  TESSERA_ASSIGN_OR_RETURN(stored.model, registry.ImportConfig(*json, stored.file, given));
  if (stored.model.kind_case() != config::Model::KIND_NOT_SET) return stored;
  return BadInput("model.pretrained: ", stored.file,
                  " describes another kind of model than the config does. To take only the "
                  "tensors, use init.from.");
}

absl::StatusOr<StoredModel> OfPublished(const fs::path& folder, const config::Model& given,
                                        const Registry& registry) {
  const fs::path file = folder / kModelConfig;
  if (!Exists(file)) return StoredModel();
  const absl::StatusOr<Json> json = ReadJsonObject(file);
  const absl::StatusOr<config::Model> model =
      json.ok() ? registry.ImportConfig(*json, file, given) : json.status();
  if (model.ok()) return StoredModel{*model, file};
  return BadInput(model.status().message(),
                  " To take only the tensors, link the file of weights into a folder of its own.");
}

// Takes the first of `folders` whose config is undamaged. A run's checkpoints come newest first, as
// a later phase may have changed the model's RoPE.
absl::StatusOr<StoredModel> OfCheckpoints(const std::vector<fs::path>& folders) {
  const std::string note = absl::StrCat(kNotesPrefix, kConfigNote);
  for (const fs::path& folder : folders) {
    const absl::StatusOr<Manifest> manifest =
        Manifest::Parse(Manifest::ReadText(folder).value_or(""), folder);
    if (!manifest.ok() || !manifest->files.contains(note)) continue;
    const FileSummary& summary = manifest->files.at(note);
    const std::string text = ReadFileWhole(folder / note, summary.bytes).value_or("");
    if (absl::ComputeCrc32c(text) != summary.crc32c) continue;
    // Parses only `model`, which comes first, as this binary may not know the custom types in
    // another binary's config.
    MergedConfig config;
    const absl::Status parsed =
        config.MergeText(text.substr(0, text.find("\n}\n") + 2), folder / note);
    if (!parsed.ok() && text.starts_with("model {\n  custom {")) break;
    TESSERA_RETURN_IF_ERROR(parsed);
    StoredModel stored{config.config().model(), folder / note};
    stored.model.clear_pretrained();
    stored.model.clear_revision();
    stored.model.clear_from_scratch();
    return stored;
  }
  return StoredModel();
}

absl::StatusOr<StoredModel> OfWeights(const fs::path& path, const config::Model& given,
                                      const Registry& registry) {
  if (std::error_code error; !fs::is_directory(path, error)) {
    if (Manifest::IsIn(path.parent_path())) return OfCheckpoints({path.parent_path()});
    // Beside a weights file that is not named as transformers names them, a config.json may be
    // unrelated.
    const absl::StatusOr<StoredModel> stored = OfPublished(path.parent_path(), given, registry);
    return stored.ok() || Matches("model*.safetensors", path.filename().string()) ? stored
                                                                                  : StoredModel();
  }
  if (HasPublishedWeights(path)) return OfPublished(path, given, registry);
  if (Manifest::IsIn(path)) return OfCheckpoints({path});
  TESSERA_ASSIGN_OR_RETURN(const std::vector<CheckpointEntry> entries,
                           ListCheckpoints(CheckpointsAt(path)));
  std::vector<fs::path> folders;
  folders.reserve(entries.size());
  for (const CheckpointEntry& entry : entries) folders.push_back(CheckpointsAt(path) / entry.name);
  return OfCheckpoints(folders);
}

bool AreOfOneKind(const config::Model& stored, const config::Model& given) {
  if (stored.kind_case() == config::Model::KIND_NOT_SET) return false;
  return given.kind_case() == config::Model::KIND_NOT_SET ||
         given.kind_case() == stored.kind_case();
}

absl::StatusOr<StoredModel> FindStoredModel(const config::Config& config,
                                            const Registry& registry) {
  const config::Model& given = config.model();
  if (!config.init().from().empty()) {
    absl::StatusOr<StoredModel> stored = OfWeights(WithHome(config.init().from()), given, registry);
    if (!stored.ok()) return BadInput("init.from: ", stored.status().message());
    if (AreOfOneKind(stored->model, given)) return stored;
  }
  return given.pretrained().empty() ? StoredModel()
                                    : OfPretrained(WithHome(given.pretrained()), given, registry);
}

}  // namespace

absl::StatusOr<std::optional<Checkpoint>> FindCheckpointAt(const Group& group, const fs::path& path,
                                                           bool first_rank_reads,
                                                           std::optional<int64_t> step) {
  TESSERA_ASSIGN_OR_RETURN(const std::string kind, FromFirstRank(group, [&]() -> std::string {
                             if (Manifest::IsIn(path)) return "checkpoint";
                             return Exists(CheckpointsIn(path)) ? "run" : "directory";
                           }));
  if (kind != "checkpoint") {
    return Checkpoint::Find(group, kind == "run" ? CheckpointsIn(path) : path, first_rank_reads,
                            step);
  }
  absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(group, path, first_rank_reads);
  if (!checkpoint.ok()) return BadInput(checkpoint.status().message());
  if (!step || checkpoint->notes().step == *step) return *std::move(checkpoint);
  return BadInput(path.string(), " is the checkpoint of step ", checkpoint->notes().step,
                  ", and not of step ", *step, ".");
}

absl::Status AddStoredModelFields(MergedConfig& config, const Registry& registry,
                                  const Group& group) {
  const config::Model& given = config.config().model();
  if (given.pretrained().empty() && config.config().init().from().empty()) return absl::OkStatus();
  const absl::StatusOr<StoredModel> found =
      group.rank() == 0 ? FindStoredModel(config.config(), registry) : StoredModel();
  TESSERA_RETURN_IF_ERROR(config.Locate(Agree(group, found.status())));
  config::Config base;
  TORCH_CHECK(base.mutable_model()->ParseFromString(
      BroadcastText(group, found->model.SerializeAsString(), 0)));
  registry.AdaptConfig(given, *base.mutable_model());
  config.MergeUnder(std::move(base), BroadcastText(group, found->file, 0));
  return absl::OkStatus();
}

}  // namespace tessera
