#include "trainer/job/stored_model.h"

#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/crc/crc32c.h"
#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/base/files.h"
#include "trainer/base/json.h"
#include "trainer/base/name_patterns.h"
#include "trainer/base/out_folder.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/checkpoint/shelf.h"
#include "trainer/hugging_face/folder.h"
#include "trainer/hugging_face/read_config.h"
#include "trainer/job/open_fold.h"
#include "trainer/job/run_notes.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A model of no kind stands for none.
struct StoredModel {
  config::Model model;
  std::string file;
};

fs::path ShelfAt(const fs::path& path) {
  return Exists(CheckpointsIn(path)) ? CheckpointsIn(path) : path;
}

absl::StatusOr<StoredModel> FromHuggingFace(const Json& json, const fs::path& file) {
  StoredModel stored{.file = file};
  TESSERA_ASSIGN_OR_RETURN(*stored.model.mutable_llama(), ReadLlamaConfig(json, file));
  return stored;
}

absl::StatusOr<StoredModel> OfPretrained(const fs::path& folder) {
  if (std::error_code error; !fs::is_directory(folder, error)) {
    return BadInput("model.pretrained: There is no folder ", folder.string(),
                    ". To get a model from the Hub, use //tools:hf.");
  }
  if ((Manifest::IsIn(folder) || Exists(CheckpointsIn(folder))) && !Exists(folder / kModelConfig)) {
    return BadInput("model.pretrained: ", folder.string(),
                    " is Tessera's own. Export it first, or name it in init.from.");
  }
  const absl::StatusOr<Json> json = ReadJsonObject(folder / kModelConfig);
  if (!json.ok()) return BadInput("model.pretrained: ", json.status().message());
  return FromHuggingFace(*json, folder / kModelConfig);
}

absl::StatusOr<StoredModel> OfPublished(const fs::path& folder, const config::Model& given) {
  const fs::path file = folder / kModelConfig;
  if (given.has_custom() || !Exists(file)) return StoredModel();
  TESSERA_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(file));
  TESSERA_ASSIGN_OR_RETURN(const std::optional<config::Evoformer> evoformer,
                           ReadOpenFoldConfig(json, file));
  StoredModel stored{.file = file};
  if (evoformer) *stored.model.mutable_evoformer() = *evoformer;
  if (evoformer || given.has_evoformer()) return stored;
  absl::StatusOr<StoredModel> llama = FromHuggingFace(json, file);
  if (llama.ok()) return llama;
  return BadInput(llama.status().message(),
                  " To take only the tensors, link the file of weights into a folder of its own.");
}

// All checkpoints of a run have one model, so any whose config is undamaged will do.
absl::StatusOr<StoredModel> OfCheckpoints(const std::vector<fs::path>& folders) {
  const std::string note = absl::StrCat(kNotesPrefix, kConfigNote);
  for (const fs::path& folder : folders) {
    const absl::StatusOr<Manifest> manifest =
        Manifest::Parse(Manifest::ReadText(folder).value_or(""), folder);
    if (!manifest.ok() || !manifest->files.contains(note)) continue;
    const FileSummary& summary = manifest->files.at(note);
    const std::string text = ReadFileWhole(folder / note, summary.bytes).value_or("");
    if (absl::ComputeCrc32c(text) != summary.crc32c) continue;
    // The model comes first. This binary need not know the type of another's data, or model.
    MergedConfig config;
    const absl::Status parsed =
        config.MergeText(text.substr(0, text.find("\n}\n") + 2), folder / note);
    if (!parsed.ok() && text.starts_with("model {\n  custom {")) break;
    TESSERA_RETURN_IF_ERROR(parsed);
    StoredModel stored{config.config().model(), folder / note};
    stored.model.clear_pretrained();
    return stored;
  }
  return StoredModel();
}

absl::StatusOr<StoredModel> OfWeights(const fs::path& path, const config::Model& given) {
  if (std::error_code error; !fs::is_directory(path, error)) {
    if (Manifest::IsIn(path.parent_path())) return OfCheckpoints({path.parent_path()});
    // Beside a file of another name than transformers gives, a config.json may be anyone's.
    const absl::StatusOr<StoredModel> stored = OfPublished(path.parent_path(), given);
    return stored.ok() || Matches("model*.safetensors", path.filename().string()) ? stored
                                                                                  : StoredModel();
  }
  if (HasPublishedWeights(path)) return OfPublished(path, given);
  if (Manifest::IsIn(path)) return OfCheckpoints({path});
  TESSERA_ASSIGN_OR_RETURN(const std::vector<Shelved> shelved, ListShelf(ShelfAt(path)));
  std::vector<fs::path> folders;
  folders.reserve(shelved.size());
  for (const Shelved& entry : shelved) folders.push_back(ShelfAt(path) / entry.name);
  return OfCheckpoints(folders);
}

bool AreOfOneKind(const config::Model& stored, const config::Model& given) {
  if (stored.kind_case() == config::Model::KIND_NOT_SET) return false;
  return given.kind_case() == config::Model::KIND_NOT_SET ||
         given.kind_case() == stored.kind_case();
}

absl::StatusOr<StoredModel> Find(const config::Config& config) {
  const config::Model& given = config.model();
  if (!config.init().from().empty()) {
    absl::StatusOr<StoredModel> stored = OfWeights(WithHome(config.init().from()), given);
    if (!stored.ok()) return BadInput("init.from: ", stored.status().message());
    if (AreOfOneKind(stored->model, given)) return stored;
  }
  return given.pretrained().empty() ? StoredModel() : OfPretrained(WithHome(given.pretrained()));
}

}  // namespace

absl::StatusOr<std::optional<Checkpoint>> FindCheckpointAt(const Group& group, const fs::path& path,
                                                           bool first_rank_reads,
                                                           std::optional<int64_t> step) {
  TESSERA_ASSIGN_OR_RETURN(const std::string kind, FromFirstRank(group, [&]() -> std::string {
                             if (Manifest::IsIn(path)) return "checkpoint";
                             return Exists(CheckpointsIn(path)) ? "run" : "shelf";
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

absl::Status AddStoredModelFields(MergedConfig& config, const Group& group) {
  const config::Model& given = config.config().model();
  if (given.pretrained().empty() && config.config().init().from().empty()) return absl::OkStatus();
  if (!given.pretrained().empty() && (given.has_custom() || given.has_evoformer())) {
    return config.Locate(
        BadInput("model.pretrained is for a Llama. To start another model from stored weights, use "
                 "init.from."));
  }
  const absl::StatusOr<StoredModel> found =
      group.rank() == 0 ? Find(config.config()) : StoredModel();
  TESSERA_RETURN_IF_ERROR(config.Locate(Agree(group, found.status())));
  config::Config base;
  TORCH_CHECK(base.mutable_model()->ParseFromString(
      BroadcastText(group, found->model.SerializeAsString(), 0)));
  config.MergeUnder(std::move(base), BroadcastText(group, found->file, 0));
  return absl::OkStatus();
}

}  // namespace tessera
