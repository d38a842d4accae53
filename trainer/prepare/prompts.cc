#include "trainer/prepare/prompts.h"

#include <utility>

#include "parallel/status.h"
#include "trainer/prepare/chat_files.h"
#include "trainer/prepare/helper.h"

namespace tessera {

absl::StatusOr<Prompts> Prompts::Encode(const Group& everyone, const config::Generate& generate,
                                        uint64_t seed, const Model& model, SideFiles side_files) {
  constexpr int64_t kMaxByteVocabulary = 512;  // The bytes, with room for special tokens.
  Prompts prompts;
  prompts.everyone_ = everyone;
  prompts.texts_.assign(generate.prompts().begin(), generate.prompts().end());
  prompts.options_ = {generate.max_tokens(), generate.temperature(), seed};
  if (HasTokenizer(side_files)) {
    const Json request = {
        {"command", "encode"}, {"prompts", prompts.texts_}, {"chat", generate.chat()}};
    TESSERA_ASSIGN_OR_RETURN(const Json reply, AskHelper(everyone, request, side_files));
    prompts.ids_ = reply.at("ids");
    prompts.options_.stop_ids = StopTokens(side_files);
    for (const int64_t id : reply.at("stop_ids")) prompts.options_.stop_ids.insert(id);
    prompts.tokenizer_ = std::move(side_files);
  } else if (generate.chat() || model.vocab_size() > kMaxByteVocabulary) {
    return BadInput("The model has no tokenizer, so it cannot ",
                    generate.chat() ? "chat." : "read a prompt.",
                    " Export it, add the tokenizer's files, and name that folder in "
                    "model.pretrained.");
  } else {
    for (const std::string& text : prompts.texts_) {
      TokenIds& ids = prompts.ids_.emplace_back();
      for (const char byte : text) ids.push_back(static_cast<uint8_t>(byte));
    }
    // Tokens beyond the bytes have no text.
    for (int64_t id = 256; id < model.vocab_size(); ++id) prompts.options_.stop_ids.insert(id);
  }
  for (const TokenIds& ids : prompts.ids_) TESSERA_RETURN_IF_ERROR(CheckPrompt(model, ids));
  return prompts;
}

absl::StatusOr<Generations> Prompts::Continue(Runner& runner) const {
  std::vector<TokenIds> continuations;
  std::vector<std::string> added;
  for (const TokenIds& prompt : ids_) {
    TESSERA_ASSIGN_OR_RETURN(continuations.emplace_back(),
                             tessera::Continue(runner, everyone_, prompt, options_));
    added.emplace_back(continuations.back().begin(), continuations.back().end());
  }
  if (!tokenizer_.empty()) {
    const Json request = {
        {"command", "decode"}, {"prompts", ids_}, {"continuations", continuations}};
    TESSERA_ASSIGN_OR_RETURN(const Json reply, AskHelper(everyone_, request, tokenizer_));
    added = reply.at("texts");
  }
  Generations generations;
  for (size_t i = 0; i < texts_.size(); ++i) generations.emplace_back(texts_[i], added.at(i));
  return generations;
}

}  // namespace tessera
