// Registers the decoder with the trainer: its config, and the import and export of Hugging Face
// folders. What differs among the families is in decoders/.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <utility>

#include "base/format.h"
#include "models/llama/llama.h"
#include "parallel/status.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/config/options.h"
#include "trainer/families/built_ins.h"
#include "trainer/families/hugging_face/config_file.h"
#include "trainer/families/hugging_face/multimodal.h"
#include "trainer/families/hugging_face/peft_layers.h"
#include "trainer/families/hugging_face/quantized.h"

namespace tessera {
namespace {

constexpr const char* kHead = "lm_head.weight";
constexpr const char* kEmbedding = "model.embed_tokens.weight";

absl::StatusOr<FamilyModel> ReadTextModel(const Json& config, const std::string& file) {
  const std::optional<Json> text = TextConfigOf(config);
  return ReadConfig(text.value_or(config), file + (text ? ": text_config." : ": "));
}

Conversions ConversionsOf(const Family& family, const LlamaOptions& resolved) {
  return family.map_tensors != nullptr ? family.map_tensors(resolved) : Conversions();
}

// Gives a folder's tensors the parameters' names and shapes. `config` is its config.json. Returns
// the model that this describes, or nullopt for a bare file of weights.
absl::StatusOr<std::optional<LlamaOptions>> AdoptTensors(const Json& config,
                                                         StoredTensors& stored) {
  stored.UseAbsolutePaths();
  TensorMap& tensors = stored.tensors;
  Dropping({"*.rotary_emb.inv_freq"}).to_ours(tensors);
  const absl::StatusOr<FamilyModel> model = ReadTextModel(config, "");
  const absl::StatusOr<LlamaOptions> options =
      model.ok() ? model->options.Resolve(/*tensor_degree=*/1) : model.status();
  TESSERA_RETURN_IF_ERROR(WidenQuantized(model.ok() ? config : Json(), tensors));
  if (!options.ok()) return std::nullopt;
  if (TextConfigOf(config)) tensors = WrappedTensors::Of(std::move(tensors)).text;
  // A model that was saved without its output layer has no prefix.
  if (tensors.contains("embed_tokens.weight")) {
    Renaming({{kHead, kHead}, {"*", "model.*"}}).to_ours(tensors);
  }
  for (const Conversion& step : ConversionsOf(*model->family, *options)) {
    if (step.to_ours) step.to_ours(tensors);
  }
  return *options;
}

// Compares the output layer with the embedding, in at most their first `elements`.
absl::StatusOr<bool> IsHeadTheEmbedding(const StoredTensors& stored, int64_t elements) {
  if (stored.tensors.at(kHead).shape != stored.tensors.at(kEmbedding).shape) return false;
  const Region whole = Region::Whole(stored.tensors.at(kHead).shape);
  for (const Range chunk : Chunks({0, std::min(elements, whole.size())}, kChunkElements)) {
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor a, stored.Read(kHead, whole.Slice(chunk)));
    TESSERA_ASSIGN_OR_RETURN(const at::Tensor b, stored.Read(kEmbedding, whole.Slice(chunk)));
    if (!a.equal(b.to(a.dtype()))) return false;
  }
  return true;
}

// Like transformers, it does not tie two tables that are stored and differ. A wrapper may tie them
// whatever its text model says. Any error in the weights is left for their loading to report.
bool IsTied(const Json& config, const std::filesystem::path& folder, bool says_tied) {
  const bool is_wrapped = TextConfigOf(config).has_value();
  if (!says_tied && !is_wrapped) return false;
  absl::StatusOr<StoredTensors> stored = OpenSafetensors(folder);
  if (!stored.ok() || !AdoptTensors(config, *stored).ok()) return says_tied;
  if (!stored->tensors.contains(kHead) || !stored->tensors.contains(kEmbedding)) return true;
  return says_tied && IsHeadTheEmbedding(*stored, kChunkElements).value_or(true);
}

absl::StatusOr<bool> ImportDecoderConfig(const Json& json, const std::string& file,
                                         config::Llama& message) {
  TESSERA_ASSIGN_OR_RETURN(FamilyModel model, ReadTextModel(json, file));
  model.options.tie_embeddings =
      IsTied(json, std::filesystem::absolute(file).parent_path(), model.options.tie_embeddings);
  FillFrom(model.options, message);
  return true;
}

// A stored scaling's other fields, and DeepSeek's sharpened attention, belong to its kind and
// factor.
void AdaptRopeScaling(const config::RopeScaling& given, config::Llama& stored) {
  const auto before = OptionsFrom<RopeScaling>(stored.rope_scaling());
  config::RopeScaling& scaling = *stored.mutable_rope_scaling();
  if (given.has_kind() && given.kind() != scaling.kind()) {
    scaling.Clear();
    if (given.kind() != config::RopeScaling::NONE) scaling.set_factor(before.factor);
  }
  const double factor =
      given.has_factor() ? given.factor() : OptionsFrom<RopeScaling>(scaling).factor;
  if (factor == before.factor || before.factor <= 1) return;
  RopeScaling usual = before;
  usual.attention_factor.reset();
  if (std::abs(before.Magnitude() - usual.Magnitude()) < 1e-6) scaling.clear_attention_factor();
  if (stored.latent_attention().kv_rank() > 0 && stored.has_attention_scale()) {
    const double root = std::sqrt(stored.head_dim());
    const double stretch = std::log(std::max(factor, 1.0)) / std::log(before.factor);
    const double sharpening = (std::sqrt(stored.attention_scale() * root) - 1) * stretch + 1;
    stored.set_attention_scale(sharpening * sharpening / root);
  }
}

void AdaptDecoderConfig(const config::Llama& given, config::Llama& stored) {
  if (given.has_rope_scaling()) AdaptRopeScaling(given.rope_scaling(), stored);
  // Gemma's scale follows the width.
  if (given.has_dim() && stored.dim() > 1 && stored.embedding_scale() == std::sqrt(stored.dim())) {
    stored.set_embedding_scale(std::sqrt(given.dim()));
  }
}

// Appends rows that are the mean of the table's rows, so that no new token starts out more likely
// than the old ones. Only the ranks that have new rows read the whole table.
StoredTensor Grown(const StoredTensor& table, int64_t rows) {
  const int64_t dim = table.shape[1];
  const auto read = [table, dim, mean = std::make_shared<at::Tensor>()](
                        const StoredTensor::Ranges& ranges) -> absl::StatusOr<at::Tensor> {
    if (!mean->defined()) {
      const at::Tensor sum = at::zeros({dim}, at::kDouble);
      for (const Range some : Chunks({0, table.shape[0]}, CeilDiv(kChunkElements, dim))) {
        TESSERA_ASSIGN_OR_RETURN(const at::Tensor values, table.Read({some, {0, dim}}));
        sum.add_(values.sum(at::IntArrayRef{0}, /*keepdim=*/false, at::kDouble));
      }
      *mean = (sum / table.shape[0]).to(table.dtype);
    }
    return mean->slice(0, ranges[1].begin, ranges[1].end).expand({ranges[0].size(), -1});
  };
  return Concatenated(
      {table, StoredTensor::Computed(table.dtype, {rows - table.shape[0], dim}, read)});
}

absl::Status ImportDecoderWeights(const config::Llama& message, ImportedWeights& weights) {
  const auto wanted = OptionsFrom<LlamaOptions>(message);
  TESSERA_ASSIGN_OR_RETURN(const std::optional<LlamaOptions> published,
                           AdoptTensors(weights.config, weights.stored));
  TensorMap& tensors = weights.stored.tensors;
  // A tied table may be stored under either name, or under both.
  if ((wanted.tie_embeddings || (published && published->tie_embeddings)) &&
      tensors.contains(kHead) != tensors.contains(kEmbedding)) {
    const StoredTensor table = Take(tensors, tensors.contains(kHead) ? kHead : kEmbedding);
    tensors[kEmbedding] = table;
    if (!wanted.tie_embeddings) tensors[kHead] = table;
  } else if (wanted.tie_embeddings && tensors.contains(kHead) && weights.is_first_rank) {
    TESSERA_ASSIGN_OR_RETURN(const bool equal, IsHeadTheEmbedding(weights.stored, INT64_MAX));
    if (equal) tensors.erase(kHead);
  }
  for (const char* const name : {kEmbedding, kHead}) {
    if (published && wanted.vocab_size > published->vocab_size &&
        HasShape(tensors, name, {published->vocab_size, published->dim})) {
      tensors[name] = Grown(tensors[name], wanted.vocab_size);
    }
  }
  return absl::OkStatus();
}

// Puts the trained text model back into the multimodal model that it came from.
absl::Status Rewrap(const Json& wrapper, ExportedModel& exported) {
  absl::StatusOr<StoredTensors> stored = OpenSafetensors(exported.origin);
  if (!stored.ok() || ReadJsonObject(exported.origin / kModelConfig).value_or(Json()) != wrapper) {
    return BadInput(
        "The model is part of a multimodal one, whose other tensors are in the folder that it came "
        "from. That is no longer ",
        exported.origin.string(), ". Name it with --set='model { pretrained: \"FOLDER\" }'.");
  }
  stored->UseAbsolutePaths();
  TESSERA_RETURN_IF_ERROR(WidenQuantized(wrapper, stored->tensors));
  WrappedTensors parts = WrappedTensors::Of(std::move(stored->tensors));
  parts.text = std::move(exported.weights.tensors);
  exported.weights.tensors = std::move(parts).Joined();
  exported.config = WithTextConfig(wrapper, std::move(exported.config));
  return absl::OkStatus();
}

absl::Status ExportDecoder(const config::Llama& message, ExportedModel& exported) {
  TESSERA_ASSIGN_OR_RETURN(const LlamaOptions options,
                           OptionsFrom<LlamaOptions>(message).Resolve(/*tensor_degree=*/1));
  const Json original = std::move(exported.config);
  const std::optional<Json> text = TextConfigOf(original);
  TESSERA_ASSIGN_OR_RETURN(FamilyConfig written,
                           WriteConfig(options, text.value_or(original), exported.sequence_length));
  exported.config = std::move(written.json);
  // transformers 4 and 5 each have their own name for it.
  exported.config["dtype"] = exported.config["torch_dtype"] = FormatDtype(exported.dtype);
  exported.weights.UseAbsolutePaths();
  const Conversions steps = ConversionsOf(*written.family, options);
  for (const Conversion& step : std::views::reverse(steps)) {
    if (step.to_theirs) step.to_theirs(exported.weights.tensors);
  }
  if (!text || exported.origin.empty()) return absl::OkStatus();
  if ((*text)["model_type"] == written.family->model_type) return Rewrap(original, exported);
  return BadInput("The config has made the text model a ", written.family->model_type,
                  ", which no longer fits the multimodal model that it came from.");
}

absl::StatusOr<PeftLayers> DecoderPeftLayers(const config::Llama& message, const Json& config) {
  TESSERA_ASSIGN_OR_RETURN(const LlamaOptions options,
                           OptionsFrom<LlamaOptions>(message).Resolve(/*tensor_degree=*/1));
  const absl::StatusOr<FamilyModel> base = ReadTextModel(config, "");
  if (!base.ok()) return PeftLayers();
  return PeftLayersOf(*base->family, options, TextConfigOf(config).has_value());
}

}  // namespace

void AddLlama(Registry& registry) {
  registry.AddModel<config::Llama>(
      [](const config::Llama& llama, const ModelLayout& layout) {
        return MakeLlama(OptionsFrom<LlamaOptions>(llama), layout);
      },
      {.import_config = ImportDecoderConfig,
       .import_weights = ImportDecoderWeights,
       .export_model = ExportDecoder,
       .fill_defaults = FillDefaults<LlamaOptions>,
       .adapt_config = AdaptDecoderConfig,
       .peft_layers = DecoderPeftLayers});
}

}  // namespace tessera
