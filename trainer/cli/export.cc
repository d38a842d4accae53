#include <filesystem>
#include <utility>

#include "base/files.h"
#include "base/format.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/cli/commands.h"
#include "trainer/job/initial_state.h"
#include "trainer/job/run_notes.h"

namespace tessera {
namespace {

// A save_planner may have left some parameters out.
absl::Status CheckComplete(const StoredTensors& weights, const Model& model) {
  for (const Parameter& parameter : ListParameters(model)) {
    if (!weights.tensors.contains(parameter.name)) {
      return BadInput(weights.folder.string(), " was saved without ", parameter.name, ".");
    }
  }
  return absl::OkStatus();
}

// Returns where the run's first weights are. The folder may have moved, so `config` may name one
// with the same config.json as its `model.pretrained`, which is then cleared.
std::filesystem::path TakeOrigin(const RunNotes& notes, MergedConfig& config) {
  const std::filesystem::path given = WithHome(config.config().model().pretrained());
  const bool has_moved = !given.empty() && notes.side_files.contains(kModelConfig) &&
                         ReadJsonObject(given / kModelConfig).value_or(Json()) ==
                             ParseJsonObject(notes.side_files.at(kModelConfig), "").value_or(false);
  if (has_moved) config.Clear("model.pretrained");
  return has_moved && !notes.origin.empty() ? given : std::filesystem::path(notes.origin);
}

absl::Status Write(const Invocation& call, const Checkpoint& checkpoint) {
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  MergedConfig config = call.config;
  const std::filesystem::path origin = TakeOrigin(notes, config);
  TESSERA_ASSIGN_OR_RETURN(config, OverConfigOf(checkpoint, config, call.registry));
  TESSERA_ASSIGN_OR_RETURN(InitialState initial,
                           InitialState::OfOwnRun(checkpoint, config.config(), /*resumes=*/false));
  if (!initial.options.rules.empty()) {
    return BadInput(
        "export writes the weights as they are, and takes no new rules in "
        "parallelism.fsdp.load_planner.");
  }
  const config::Config trained = call.registry.WithDefaults(notes.config);
  TESSERA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                           call.registry.MakeModel(trained.model(), {}));
  TESSERA_RETURN_IF_ERROR(CheckComplete(initial.stored.value(), *model));

  const at::ScalarType dtype = call.line.dtype.value_or(at::kFloat);
  std::string& json = initial.side_files[kModelConfig];
  ExportedModel exported{std::move(initial.stored).value(),
                         ParseJsonObject(json, "").value_or(Json::object()), dtype,
                         trained.data().sequence_length(), origin};
  TESSERA_RETURN_IF_ERROR(call.registry.Export(trained.model(), exported));
  json = exported.config.dump(2) + "\n";
  TESSERA_RETURN_IF_ERROR(
      WriteModelFolder(call.line.to.value(), exported.weights, dtype, initial.side_files));
  const char* const no_tokenizer = model->vocab_size() ? ". It has no tokenizer." : ".";
  call.console.Say(absl::StrCat(
      "Exported ", initial.description, ", to ", call.line.to.value(), " in ", FormatDtype(dtype),
      HasTokenizer(initial.side_files) ? ", with its tokenizer." : no_tokenizer));
  return absl::OkStatus();
}

}  // namespace

// All ranks take part in verifying the checkpoint, and the first rank writes the folder.
absl::Status Export(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const Checkpoint checkpoint, call.FindCheckpoint());
  return Agree(call.world.Everyone(),
               call.world.rank() == 0 ? Write(call, checkpoint) : absl::OkStatus());
}

}  // namespace tessera
