// A file of tokens, whatever its format.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "trainer/data/tokens/token_array.h"

namespace tessera {

inline constexpr int64_t kMagicBytes = 16;  // Enough to tell each format by.

struct TokenFile {
  // Where the examples begin, as another file has it. That is not checked yet.
  struct Examples {
    DataFile source;
    int64_t count = 0;
    // The first token of each of these examples. That of number `count` is the end of the last.
    std::function<absl::StatusOr<std::vector<int64_t>>(Range)> starts;
  };

  const std::string& name() const { return tokens.file().name(); }
  bool has_chats() const { return mask && examples; }

  TokenArray tokens;
  std::string format;              // Empty for the bytes of a text.
  std::optional<TokenArray> mask;  // 0 for each token that is not to be predicted.
  std::optional<Examples> examples;
};

struct TokenFileOptions {
  std::optional<int64_t> width;  // Of the tokens of a file that has no header, in bytes.
  std::optional<int64_t> vocab_size;
  bool has_tokenizer = false;  // If the model has one, it has no use for bytes.
  bool olmo_label_masks = true;
  bool follow_links = true;
  bool check_content = true;
  bool may_pack = true;  // If not, a list of examples that takes time to read is left unread.
};

}  // namespace tessera
