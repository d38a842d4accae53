#include "trainer/families/hugging_face/multimodal.h"

#include <algorithm>
#include <array>
#include <utility>

namespace tessera {
namespace {

// The wrappers that leave text to their text model, each with its default type of that model.
constexpr auto kWrappers =
    std::to_array<std::pair<const char*, const char*>>({{"gemma3", "gemma3_text"},
                                                        {"mistral3", "mistral"},
                                                        {"llava", "llama"},
                                                        {"qwen3_5", "qwen3_5_text"},
                                                        {"qwen3_5_moe", "qwen3_5_moe_text"}});

}  // namespace

std::optional<Json> TextConfigOf(const Json& config) {
  for (const auto& [wrapper, usual] : kWrappers) {
    if (!config.contains("model_type") || config["model_type"] != wrapper) continue;
    if (!config.contains("text_config") || !config["text_config"].is_object()) break;
    Json text = config["text_config"];
    text.emplace("model_type", usual);
    for (const char* const key : {"quantization_config", "bos_token_id", "eos_token_id"}) {
      if (config.contains(key) && !config[key].is_null()) text[key] = config[key];
    }
    return text;
  }
  return std::nullopt;
}

Json WithTextConfig(Json config, Json text) {
  text.erase("architectures");
  config.erase("quantization_config");
  for (const char* const key : {"tie_word_embeddings", "dtype", "torch_dtype"}) {
    config[key] = text[key];
  }
  if (config.contains("vocab_size")) config["vocab_size"] = text["vocab_size"];
  config["text_config"] = std::move(text);
  return config;
}

// transformers saves the text model as "language_model", and has it in memory within "model".
WrappedTensors WrappedTensors::Of(TensorMap all) {
  const bool is_inside = std::ranges::any_of(
      all, [](const auto& tensor) { return tensor.first.starts_with("model.language_model."); });
  WrappedTensors parts{.names = is_inside ? Renaming({{"model.language_model.*", "model.*"}})
                                          : Renaming({{"language_model.*", "*"}})};
  for (auto& [name, tensor] : all) {
    const bool is_text =
        name.starts_with(is_inside ? "model.language_model." : "language_model.") ||
        name.starts_with("lm_head.");
    (is_text ? parts.text : parts.others)[name] = std::move(tensor);
  }
  parts.names.to_ours(parts.text);
  return parts;
}

TensorMap WrappedTensors::Joined() && {
  names.to_theirs(text);
  for (auto& [name, tensor] : others) tensor.keeps_dtype = true;
  text.merge(others);
  return std::move(text);
}

}  // namespace tessera
