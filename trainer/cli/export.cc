#include <ATen/ATen.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/format.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/adapters.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/checkpoint/peft_folder.h"
#include "trainer/checkpoint/tensor_views.h"
#include "trainer/cli/commands.h"
#include "trainer/job/initial_state.h"
#include "trainer/job/run_notes.h"
#include "trainer/job/stored_model.h"
#include "trainer/prepare/model_sources.h"

namespace tessera {
namespace {

// Returns where the run's first weights are. The folder may have moved, so `config` may name one
// with the same config.json as its `model.pretrained`, which is then cleared.
std::filesystem::path TakeOrigin(const RunNotes& notes, MergedConfig& config) {
  const std::filesystem::path given = WithHome(config.config().model().pretrained());
  const bool has_moved = !given.empty() && notes.side_files.contains(kModelConfig) &&
                         ReadJsonObject(given / kModelConfig).value_or(Json()) ==
                             ParseJsonObject(notes.side_files.at(kModelConfig), "").value_or(false);
  if (has_moved) config.Clear("model.pretrained");
  return has_moved ? given : "";
}

// The export of one checkpoint. All ranks take part in checking the files, and the first rank
// writes.
class Exporter {
 public:
  Exporter(const Invocation& call, const RunNotes& notes)
      : call_(call),
        trained_(call.registry.WithDefaults(notes.config)),
        dtype_(call.line.dtype.value_or(at::kFloat)) {}

  absl::Status Open(const Checkpoint& checkpoint, const RunNotes& notes) {
    const Group everyone = call_.world.Everyone();
    folder_ = checkpoint.folder();
    MergedConfig config = call_.config;
    std::string moved = TakeMovedBase(everyone, notes, config);
    if (moved.empty()) moved = BroadcastText(everyone, TakeOrigin(notes, config), 0);
    if (!moved.empty()) config.Clear("model.pretrained");
    TESSERA_ASSIGN_OR_RETURN(config, OverConfigOf(checkpoint, config, call_.registry));
    TESSERA_ASSIGN_OR_RETURN(
        initial_, InitialState::OfOwnRun(checkpoint, config.config(), /*resumes=*/false));
    if (!initial_.options.rules.empty()) {
      return BadInput(
          "export writes the weights as they are, and takes no new rules in "
          "parallelism.fsdp.load_planner.");
    }
    if (!moved.empty() && !initial_.origin.empty()) initial_.origin = moved;
    initial_.stored.value().UseAbsolutePaths();
    TESSERA_ASSIGN_OR_RETURN(const Settings settings, Settings::From(trained_));
    lora_ = settings.lora;
    TESSERA_ASSIGN_OR_RETURN(model_, call_.registry.MakeModel(trained_.model(), {}));
    TESSERA_ASSIGN_OR_RETURN(frozen_, ChooseTrainable(*model_, lora_, settings.update));
    return initial_.base && !call_.line.adapter ? AddFrozenFromBase(moved) : absl::OkStatus();
  }

  // Makes the weights those of the plain model.
  absl::Status Merge() {
    StoredTensors& weights = initial_.stored.value();
    // A save_planner may have left some parameters out.
    for (const Parameter& parameter : ListParameters(*model_)) {
      if (weights.tensors.contains(parameter.name)) continue;
      return BadInput(weights.folder.string(), " was saved without ", parameter.name, ".");
    }
    if (lora_) {
      TESSERA_RETURN_IF_ERROR(CheckRounding(weights, lora_->scale()));
      MergeAdapters(weights, lora_->scale());
    }
    // A family may join frozen and trained weights into one tensor, which then must have one dtype.
    for (const std::string& name : frozen_) {
      if (weights.tensors.contains(name)) weights.tensors[name] = Widened(weights.tensors[name]);
    }
    return absl::OkStatus();
  }

  // Replaces the merged weights by their mean with those of `others`. Integers stay as they are.
  absl::Status AverageWith(std::span<const Exporter> others) {
    auto& own = initial_.stored.value().tensors;
    std::map<std::string, std::vector<StoredTensor>> all;
    for (const Exporter& other : others) {
      const auto& theirs = other.initial_.stored.value().tensors;
      const auto fits = [](const auto& a, const auto& b) {
        return a.first == b.first && a.second.shape == b.second.shape;
      };
      if (!std::ranges::equal(own, theirs, fits)) {
        return BadInput("--average_with: ", other.initial_.description, ", is of another model.");
      }
      for (const auto& [name, tensor] : theirs) all[name].push_back(tensor);
      absl::StrAppend(&initial_.description, &other == others.data() ? ", averaged with " : " and ",
                      other.folder_.string());
    }
    for (auto& [name, parts] : all) {
      parts.push_back(own[name]);
      if (at::isFloatingType(own[name].dtype)) own[name] = Averaged(parts);
    }
    return absl::OkStatus();
  }

  absl::Status WriteModel() {
    StoredTensors& weights = initial_.stored.value();
    std::string& json = initial_.side_files[kModelConfig];
    ExportedModel exported{std::move(weights), ParseJsonObject(json, "").value_or(Json::object()),
                           dtype_, trained_.data().sequence_length(), initial_.origin};
    TESSERA_RETURN_IF_ERROR(call_.registry.Export(trained_.model(), exported));
    json = exported.config.dump(2) + "\n";
    TESSERA_RETURN_IF_ERROR(
        WriteModelFolder(call_.line.to.value(), exported.weights, dtype_, initial_.side_files));
    Announce("");
    return absl::OkStatus();
  }

  absl::Status WriteAdapter() {
    if (!lora_) return BadInput("--adapter is given, but the run has no lora.");
    for (const Parameter& parameter : ListParameters(*model_)) {
      const bool is_trained = parameter.tensor.requires_grad() || !IsLikeBase(parameter.name);
      if (!is_trained || IsAdapterFactor(parameter.name)) continue;
      return BadInput(parameter.name,
                      " has been trained too, which an adapter cannot hold. Export "
                      "the merged model, without --adapter.");
    }
    if (std::ranges::any_of(model_->Stages(),
                            [](const Stage& stage) { return bool{stage.update_buffers}; })) {
      return BadInput(
          "The run has updated the model's buffers, which an adapter cannot hold. Export "
          "the merged model, without --adapter.");
    }
    const auto& files = initial_.side_files;
    TESSERA_ASSIGN_OR_RETURN(
        const PeftLayers layers,
        call_.registry.LayersInPeft(
            trained_.model(),
            ParseJsonObject(files.contains(kModelConfig) ? files.at(kModelConfig) : "", "")
                .value_or(Json())));
    BaseName name;
    if (const std::optional<Base>& base = initial_.base; base && base->is_left_out) {
      name = {base->hub_id.empty() ? base->path : base->hub_id, base->revision};
    }
    TESSERA_RETURN_IF_ERROR(WritePeftFolder(call_.line.to.value(),
                                            {lora_->rank, lora_->alpha, initial_.stored.value()},
                                            layers, name, dtype_, files));
    Announce("the adapter of ");
    if (name.name.empty()) {
      call_.console.Say("It names no base, as that is no published model. Export the base too.");
    }
    return absl::OkStatus();
  }

 private:
  static StoredTensor Widened(const StoredTensor& x) {
    return StoredTensor::Computed(at::promoteTypes(x.dtype, at::kFloat), x.shape,
                                  [x](const StoredTensor::Ranges& part) { return x.Read(part); });
  }

  // A checkpoint that leaves the base out has just the tensors that differ from it.
  bool IsLikeBase(const std::string& name) const {
    return !initial_.base || !initial_.base->is_left_out ||
           !initial_.stored.value().tensors.contains(name);
  }

  // The run has held its frozen weights only in the compute dtype, but the base has every bit.
  absl::Status AddFrozenFromBase(const std::string& moved) {
    const Group everyone = call_.world.Everyone();
    const absl::StatusOr<std::string> path = FindBase(call_.world, initial_, moved);
    if (initial_.base.value().is_left_out) {
      TESSERA_RETURN_IF_ERROR(path.status());
      return initial_.AddBase(*path, trained_.model(), call_.registry, everyone);
    }
    absl::StatusOr<StoredTensors> base =
        path.ok() ? initial_.OpenBase(*path, trained_.model(), call_.registry, everyone)
                  : path.status();
    if (!base.ok()) {
      call_.console.SayLines(
          absl::StrCat(base.status().message(),
                       "\nThe export has them as the run held them, in its compute dtype."));
      return absl::OkStatus();
    }
    for (const std::string& name : frozen_) {
      if (base->tensors.contains(name)) initial_.stored.value().tensors[name] = base->tensors[name];
    }
    return absl::OkStatus();
  }

  absl::Status CheckRounding(const StoredTensors& weights, double scale) const {
    if (dtype_ == at::kFloat) return absl::OkStatus();
    TESSERA_ASSIGN_OR_RETURN(const double lost, LossFromRounding(weights, scale, dtype_));
    const std::string said = absl::StrFormat(
        "Rounding to %s changes the adapters' update by %.0f%%.", FormatDtype(dtype_), 100 * lost);
    if (lost > 0.5) {
      return BadInput(said, " That is most of it. Use --dtype=float32, or --adapter.");
    }
    call_.console.Say(said);
    return absl::OkStatus();
  }

  void Announce(const std::string& what) const {
    const char* const no_tokenizer = model_->vocab_size() ? ". It has no tokenizer." : ".";
    call_.console.Say(
        absl::StrCat("Exported ", what, initial_.description, ", to ", call_.line.to.value(),
                     " in ", FormatDtype(dtype_),
                     HasTokenizer(initial_.side_files) ? ", with its tokenizer." : no_tokenizer));
  }

  const Invocation& call_;
  config::Config trained_;
  at::ScalarType dtype_;
  std::filesystem::path folder_;
  InitialState initial_;
  std::optional<LoraOptions> lora_;
  std::shared_ptr<Model> model_;
  std::set<std::string> frozen_;
};

// The checkpoint to export, and those of --average_with.
absl::StatusOr<std::vector<Checkpoint>> FindCheckpoints(const Invocation& call) {
  std::vector<Checkpoint> all;
  TESSERA_ASSIGN_OR_RETURN(Checkpoint first, call.FindCheckpoint());
  all.push_back(std::move(first));
  for (const std::string& item : call.line.average_with) {
    int64_t step = 0;
    const bool is_step = absl::SimpleAtoi(item, &step);
    TESSERA_ASSIGN_OR_RETURN(
        std::optional<Checkpoint> found,
        FindCheckpointAt(call.world.Everyone(), is_step ? call.line.out.value() : item,
                         call.config.config().parallelism().fsdp().load_monolith_rank0_only(),
                         is_step ? std::optional(step) : std::nullopt));
    if (!found) return BadInput("--average_with names ", item, ", where there is no checkpoint.");
    call.ReportPassedOver(*found);
    const auto is_same = [&](const Checkpoint& other) {
      return std::filesystem::weakly_canonical(other.folder()) ==
             std::filesystem::weakly_canonical(found->folder());
    };
    if (std::ranges::none_of(all, is_same)) all.push_back(*std::move(found));
  }
  return all;
}

}  // namespace

absl::Status Export(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const std::vector<Checkpoint> checkpoints, FindCheckpoints(call));
  std::vector<Exporter> exporters;
  for (const Checkpoint& checkpoint : checkpoints) {
    TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
    TESSERA_RETURN_IF_ERROR(exporters.emplace_back(call, notes).Open(checkpoint, notes));
  }
  const auto write = [&] {
    if (call.line.adapter) return exporters[0].WriteAdapter();
    for (Exporter& exporter : exporters) TESSERA_RETURN_IF_ERROR(exporter.Merge());
    TESSERA_RETURN_IF_ERROR(exporters[0].AverageWith(std::span(exporters).subspan(1)));
    return exporters[0].WriteModel();
  };
  return Agree(call.world.Everyone(), call.world.rank() == 0 ? write() : absl::OkStatus());
}

}  // namespace tessera
