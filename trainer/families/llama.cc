// Registers the Llama with the trainer: its config, and the import and export of Hugging Face
// folders. The parameters already have transformers' names.
#include "models/llama/llama.h"

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <string_view>

#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/config/options.h"
#include "trainer/families/built_ins.h"
#include "trainer/families/llama_config.h"

namespace tessera {
namespace {

// The fields that WriteLlamaConfig knows, and dropout, which only affects training.
constexpr auto kExportedFields = std::to_array<std::string_view>(
    {"attention_bias", "dim", "dropout", "ffn_dim", "head_dim", "heads", "init_std", "kv_heads",
     "layers", "mlp_bias", "moe", "norm_epsilon", "pad_token_id", "qkv_bias", "rope_scaling",
     "rope_theta", "sliding_window", "tie_embeddings", "vocab_size"});

absl::StatusOr<bool> AreEqual(const StoredTensors& stored, const std::string& first,
                              const std::string& second) {
  if (stored.tensors.at(first).shape != stored.tensors.at(second).shape) return false;
  const Region whole = Region::Whole(stored.tensors.at(first).shape);
  for (const Range chunk : Chunks(whole.elements, kChunkElements)) {
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor a, stored.Read(first, whole.Slice(chunk)));
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor b, stored.Read(second, whole.Slice(chunk)));
    if (!a.equal(b.to(a.dtype()))) return false;
  }
  return true;
}

absl::StatusOr<bool> ImportLlamaConfig(const Json& json, const std::string& file,
                                       config::Llama& llama) {
  TESSERA_ASSIGN_OR_RETURN(llama, ReadLlamaConfig(json, file));
  return true;
}

// Some folders store tensors that are not independent weights: the RoPE frequencies, and an output
// layer that is tied to the embedding.
absl::Status DropDerivedTensors(const config::Llama& llama, ImportedWeights& weights) {
  auto& tensors = weights.stored.tensors;
  std::erase_if(tensors,
                [](const auto& tensor) { return tensor.first.ends_with(".rotary_emb.inv_freq"); });
  const std::string head = "lm_head.weight";
  const std::string embedding = "model.embed_tokens.weight";
  if (!weights.is_first_rank || !OptionsFrom<LlamaOptions>(llama).tie_embeddings ||
      !tensors.contains(head) || !tensors.contains(embedding)) {
    return absl::OkStatus();
  }
  TESSERA_ASSIGN_OR_RETURN(const bool equal, AreEqual(weights.stored, head, embedding));
  if (equal) tensors.erase(head);
  return absl::OkStatus();
}

// Refuses a setting that config.json cannot express, as transformers would silently compute a
// different function.
absl::Status CheckExportable(const config::Llama& llama) {
  config::Llama usual;
  FillDefaults<LlamaOptions>(usual);
  std::map<std::string, std::string> defaults = Flatten(usual);
  for (const auto& [path, value] : Flatten(llama)) {
    const std::string field = path.substr(0, path.find('.'));
    if (value != defaults[path] && std::ranges::count(kExportedFields, field) == 0) {
      return BadInput("model.llama.", path, " is ", value,
                      ", which a Hugging Face config.json cannot express.");
    }
  }
  return absl::OkStatus();
}

absl::Status ExportLlama(const config::Llama& llama, ExportedModel& exported) {
  TESSERA_RETURN_IF_ERROR(CheckExportable(llama));
  TESSERA_ASSIGN_OR_RETURN(const LlamaOptions options,
                           OptionsFrom<LlamaOptions>(llama).Resolve(/*tensor_degree=*/1));
  TESSERA_ASSIGN_OR_RETURN(
      exported.config,
      WriteLlamaConfig(options, exported.config, exported.dtype, exported.sequence_length));
  return absl::OkStatus();
}

}  // namespace

void AddLlama(Registry& registry) {
  registry.AddModel<config::Llama>(
      [](const config::Llama& llama, const ModelLayout& layout) {
        return MakeLlama(OptionsFrom<LlamaOptions>(llama), layout);
      },
      {.import_config = ImportLlamaConfig,
       .import_weights = DropDerivedTensors,
       .export_model = ExportLlama,
       .fill_defaults = FillDefaults<LlamaOptions>});
}

}  // namespace tessera
