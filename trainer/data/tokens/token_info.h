// NAME.info.json, in which `tokenize` describes the token file NAME.npy.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace tessera {

struct TokenInfo {
  enum class Kind : uint8_t { kText, kChats, kPairs };

  static absl::StatusOr<TokenInfo> Read(const std::string& file);

  Kind kind = Kind::kText;
  int64_t tokens = 0;
  int64_t longest = 0;  // The tokens of the longest example, or of both examples of a pair.
  std::optional<std::string> chat_template;  // If it was not the tokenizer's own.
  std::set<int64_t> end_of_turn_ids;
  std::string example;  // The first one, with its labelled tokens marked. Empty for text.
};

}  // namespace tessera
