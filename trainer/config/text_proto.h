// Parses and tokenizes the textproto of any protobuf message.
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
  int line;  // Counted from 0, or -1 if the error has no line.
  int column;
  std::string message;
};

// Removes a byte order mark, and converts line endings to LF: a lone CR would let a comment swallow
// the whole file. It is an error if the text is binary or UTF-16.
absl::StatusOr<std::string> Normalize(std::string_view text, const std::string& origin);

// Splits a textproto into tokens, whether or not it parses, until `visit` returns false.
using TextToken = google::protobuf::io::Tokenizer::Token;
void ForEachToken(std::string_view text, const std::function<bool(const TextToken&)>& visit);

// Returns the first error, if any. A number such as 010 is an error, as protobuf would read it as
// octal.
std::optional<ParseError> ParseTextProto(const std::string& text,
                                         google::protobuf::Message& message);

}  // namespace tessera
