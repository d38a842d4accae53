// Makes users' text, such as a file's name, safe to show on a terminal or in a log.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace tessera {

// Writes each control character as in C, such as \n or \x1b. Doing so twice changes nothing more.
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

}  // namespace tessera
