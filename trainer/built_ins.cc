#include "trainer/built_ins.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "models/llama/llama.h"
#include "parallel/status.h"
#include "trainer/data/built_in_text.h"
#include "trainer/data/token_source.h"

namespace tessera {
namespace {

Registry::ModelOrError LlamaFrom(const config::Llama& llama, const ModelLayout& layout) {
  const auto if_set = [](bool set, int64_t value) {
    return set ? std::optional(value) : std::nullopt;
  };
  return MakeLlama({.vocab_size = llama.vocab_size(),
                    .dim = llama.dim(),
                    .layers = llama.layers(),
                    .heads = llama.heads(),
                    .kv_heads = if_set(llama.has_kv_heads(), llama.kv_heads()),
                    .head_dim = if_set(llama.has_head_dim(), llama.head_dim()),
                    .ffn_dim = if_set(llama.has_ffn_dim(), llama.ffn_dim()),
                    .norm_epsilon = llama.norm_epsilon(),
                    .rope_theta = llama.rope_theta(),
                    .tie_embeddings = llama.tie_embeddings(),
                    .attention_bias = llama.attention_bias(),
                    .mlp_bias = llama.mlp_bias(),
                    .dropout = llama.dropout(),
                    .init_std = llama.init_std()},
                   layout);
}

// A pattern such as "*.txt" easily takes in the held-out file too.
std::string RemarkOnLeaks(const std::vector<TokenFile>& held_out, const config::Data& data) {
  std::set<decltype(TokenFile::identity)> trained;
  for (const TokenFile& file : OpenTokenFiles({data.files().begin(), data.files().end()})
                                   .value_or(std::vector<TokenFile>())) {
    trained.insert(file.identity);
  }
  for (const TokenFile& file : held_out) {
    if (trained.contains(file.identity)) {
      return absl::StrCat(" (WARNING: ", file.name, " is in data.files too)");
    }
  }
  return "";
}

Registry::SourceOrError TokensFrom(const config::Data& data, const SourceRequest& request) {
  TokenSourceOptions options{.sequence_length = data.sequence_length(),
                             .vocab_size = request.vocab_size};
  if (data.shuffle() && !request.validation) options.shuffle_seed = request.seed;
  const auto& patterns = request.validation ? data.validation_files() : data.files();
  if (patterns.empty()) {
    if (!data.files().empty()) return nullptr;
    return MakeTokenSource({BuiltInText(/*held_out=*/request.validation)}, options);
  }
  const auto open = [&]() -> Registry::SourceOrError {
    TESSERA_ASSIGN_OR_RETURN(std::vector<TokenFile> files,
                             OpenTokenFiles({patterns.begin(), patterns.end()}));
    if (request.validation) options.remark = RemarkOnLeaks(files, data);
    return MakeTokenSource(std::move(files), options);
  };
  Registry::SourceOrError source = open();
  if (source.ok()) return source;
  return BadInput(request.validation ? "data.validation_files: " : "data.files: ",
                  source.status().message());
}

}  // namespace

void AddBuiltIns(Registry& registry) {
  registry.AddModel<config::Llama>(LlamaFrom);
  registry.AddSource<config::Data>(TokensFrom);
}

}  // namespace tessera
