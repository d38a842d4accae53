// Reads the text of any protobuf message.
#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tessera {

inline constexpr int64_t kMostTextProtoBytes = 4 << 20;

struct ParseError {
  int line;  // From 0, or -1.
  int column;
  std::string message;
};

// Takes away what editors add. A lone CR would otherwise let a comment swallow the whole file.
absl::StatusOr<std::string> Normalize(std::string_view text, const std::string& origin);

// Returns the first error.
std::optional<ParseError> ParseTextProto(const std::string& text,
                                         google::protobuf::Message& message);

}  // namespace tessera
