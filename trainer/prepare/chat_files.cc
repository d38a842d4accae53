#include "trainer/prepare/chat_files.h"

#include <algorithm>

#include "base/json.h"

namespace tessera {
namespace {

constexpr const char* kGenerationConfig = "generation_config.json";

// An empty object if the file is missing or damaged.
Json JsonAmong(const SideFiles& files, const std::string& name) {
  return ParseJsonObject(files.contains(name) ? files.at(name) : "", name).value_or(Json::object());
}

// Without a file of its own, generation takes its settings from the model's config.
Json GenerationConfig(const SideFiles& files) {
  if (files.contains(kGenerationConfig)) return JsonAmong(files, kGenerationConfig);
  const Json model = JsonAmong(files, kModelConfig);
  Json config = Json::object();
  for (const char* const key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (model.contains(key)) config[key] = model[key];
  }
  return config;
}

}  // namespace

void SetChatTemplate(SideFiles& files, const std::string& text) {
  std::erase_if(files, [](const auto& file) {
    return file.first == "chat_template.json" ||
           file.first.starts_with("additional_chat_templates.");
  });
  files["chat_template.jinja"] = text;
  constexpr const char* kTokenizerConfig = "tokenizer_config.json";
  if (Json config = JsonAmong(files, kTokenizerConfig); config.erase("chat_template") > 0) {
    files[kTokenizerConfig] = config.dump(2) + "\n";
  }
}

std::set<int64_t> StopTokens(const SideFiles& files) {
  std::set<int64_t> ids;
  // Iterating over a number gives that number.
  for (const Json& id : GenerationConfig(files).value("eos_token_id", Json())) {
    if (id.is_number_integer()) ids.insert(id.get<int64_t>());
  }
  return ids;
}

void AddStopTokens(SideFiles& files, const std::set<int64_t>& ids) {
  std::set<int64_t> all = StopTokens(files);
  if (std::ranges::includes(all, ids)) return;
  all.insert(ids.begin(), ids.end());
  Json config = GenerationConfig(files);
  config["eos_token_id"] = all;
  config.erase("_from_model_config");  // Or transformers may prefer the model's config.
  files[kGenerationConfig] = config.dump(2) + "\n";
}

}  // namespace tessera
