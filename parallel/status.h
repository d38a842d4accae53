// Helpers for absl::Status and absl::StatusOr: macros that return early on an error, and BadInput,
// which builds an error that is safe to print even if it quotes the user's text.
//
//   TESSERA_RETURN_IF_ERROR(Check(options));
//   TESSERA_ASSIGN_OR_RETURN(const Mesh mesh, Mesh::Create(axes));
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

#define TESSERA_RETURN_IF_ERROR(expression)                   \
  do {                                                        \
    if (absl::Status status_ = (expression); !status_.ok()) { \
      return status_;                                         \
    }                                                         \
  } while (false)

#define TESSERA_ASSIGN_OR_RETURN(target, expression) \
  TESSERA_ASSIGN_VIA_(TESSERA_JOIN_(result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TESSERA_ASSIGN_VIA_(result, target, expression) \
  auto result = (expression);                           \
  if (!result.ok()) return std::move(result).status();  \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define TESSERA_JOIN_(a, b) TESSERA_JOIN_EXPANDED_(a, b)
#define TESSERA_JOIN_EXPANDED_(a, b) a##b

namespace tessera {

// Returns `text` with each control character escaped as in C, such as \n or \x1b. Applying it again
// changes nothing.
inline std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    // U+0080 to U+009F, which some terminals obey as they do ESC.
    const bool is_c1 =
        text.size() > 1 && text[0] == '\xC2' && (static_cast<uint8_t>(text[1]) & 0xE0) == 0x80;
    const std::string_view character = text.substr(0, is_c1 ? 2 : 1);
    if (is_c1 || absl::ascii_iscntrl(text[0])) {
      shown += absl::CHexEscape(character);
    } else {
      shown += character;
    }
    text.remove_prefix(character.size());
  }
  return shown;
}

// Returns a kInvalidArgument for a mistake in the user's input, with the pieces concatenated as its
// message. A std::string piece may hold the user's text, and so is escaped with Printable. Literals
// and string_views, such as the message of another error, are not escaped and keep their line
// breaks.
template <typename... Pieces>
absl::Status BadInput(const Pieces&... pieces) {
  const auto shown = []<typename Piece>(const Piece& piece) -> decltype(auto) {
    if constexpr (std::is_same_v<Piece, std::string>) {
      return Printable(piece);
    } else {
      return piece;
    }
  };
  return absl::InvalidArgumentError(absl::StrCat(shown(pieces)...));
}

}  // namespace tessera
