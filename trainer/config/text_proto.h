// Reads the text of any protobuf message.
#pragma once

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/message.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tessera {

inline constexpr int64_t kMaxTextProtoBytes = 4 << 20;

struct ParseError {
  int line;  // From 0, or -1.
  int column;
  std::string message;
};

// Takes away what editors add. A lone CR would otherwise let a comment swallow the whole file.
absl::StatusOr<std::string> Normalize(std::string_view text, const std::string& origin);

// Splits a textproto into tokens, whether or not it parses, until `visit` returns false.
using TextToken = google::protobuf::io::Tokenizer::Token;
void ForEachToken(std::string_view text, const std::function<bool(const TextToken&)>& visit);

// Returns the first error. A number such as 010 is one, as protobuf would take it for octal.
std::optional<ParseError> ParseTextProto(const std::string& text,
                                         google::protobuf::Message& message);

}  // namespace tessera
