#include "trainer/commands/export.h"

#include <utility>

#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/base/format.h"
#include "trainer/config/llama_options.h"
#include "trainer/hugging_face/folder.h"
#include "trainer/hugging_face/write_config.h"
#include "trainer/job/open_fold.h"
#include "trainer/job/origin.h"
#include "trainer/job/run_notes.h"

namespace tessera {
namespace {

// A save_planner may have left some out.
absl::Status CheckComplete(const StoredTensors& weights, const Registry& registry,
                           const config::Model& config) {
  TESSERA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.MakeModel(config, {}));
  for (const Parameter& parameter : ListParameters(*model)) {
    if (!weights.tensors.contains(parameter.name)) {
      return BadInput(weights.folder.string(), " was saved without ", parameter.name, ".");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ModelConfigFor(const config::Config& config,
                                           const std::string& original, at::ScalarType dtype) {
  if (config.model().has_evoformer()) {
    return OpenFoldConfig(config.model().evoformer());
  }
  TESSERA_ASSIGN_OR_RETURN(const LlamaOptions llama,
                           LlamaOptionsFrom(config.model().llama()).Resolve(/*tensor_degree=*/1));
  TESSERA_ASSIGN_OR_RETURN(
      const Json json,
      WriteLlamaConfig(llama, ParseJsonObject(original, "").value_or(Json::object()), dtype,
                       config.data().sequence_length()));
  return json.dump(2) + "\n";
}

absl::Status Write(const Invocation& call, const Checkpoint& checkpoint) {
  TESSERA_ASSIGN_OR_RETURN(const MergedConfig config, OverConfigOf(checkpoint, call.config));
  TESSERA_ASSIGN_OR_RETURN(const RunNotes notes, RunNotes::Of(checkpoint));
  if (notes.config.model().has_custom()) {
    return BadInput(
        "Only the built-in models can be exported. For whole tensors of model.custom, save with "
        "fsdp.state_dict_type \"full\".");
  }
  TESSERA_ASSIGN_OR_RETURN(Origin origin,
                           Origin::OfOwnRun(checkpoint, config.config(), /*resumes=*/false));
  if (!origin.options.rules.empty()) {
    return BadInput(
        "export writes the weights as they are, and takes no new rules in "
        "parallelism.fsdp.load_planner.");
  }
  TESSERA_RETURN_IF_ERROR(
      CheckComplete(origin.stored.value(), call.registry, notes.config.model()));

  const at::ScalarType dtype = call.line.dtype.value_or(at::kFloat);
  std::string& text = origin.side_files[kModelConfig];
  TESSERA_ASSIGN_OR_RETURN(text, ModelConfigFor(notes.config, text, dtype));
  TESSERA_RETURN_IF_ERROR(
      WriteModelFolder(call.line.to.value(), origin.stored.value(), dtype, origin.side_files));
  const char* const no_tokenizer =
      notes.config.model().has_evoformer() ? "." : ". It has no tokenizer.";
  call.console.Say(absl::StrCat(
      "Exported ", origin.description, ", to ", call.line.to.value(), " in ", FormatDtype(dtype),
      HasTokenizer(origin.side_files) ? ", with its tokenizer." : no_tokenizer));
  return absl::OkStatus();
}

}  // namespace

// The ranks share in checking the checkpoint, and the first writes.
absl::Status Export(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const Checkpoint checkpoint, call.FindCheckpoint());
  return Agree(call.world.Everyone(),
               call.world.rank() == 0 ? Write(call, checkpoint) : absl::OkStatus());
}

}  // namespace tessera
