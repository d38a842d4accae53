// A file of tokens, whatever its format.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "trainer/data/tokens/token_array.h"

namespace tessera {

inline constexpr int64_t kMagicBytes = 16;  // Enough leading bytes to recognize any format.

struct TokenFile {
  // Where the examples begin, according to a sidecar or index. Packing::Create validates the
  // offsets.
  struct Examples {
    DataFile source;
    int64_t count = 0;
    // Returns the token offsets at which a range of examples start. Index `count` is valid too, and
    // is the end of the last example.
    std::function<absl::StatusOr<std::vector<int64_t>>(Range)> starts;
  };

  const std::string& name() const { return tokens.file().name(); }
  bool has_chats() const { return mask && examples; }

  TokenArray tokens;
  std::string format;              // Empty for the bytes of a text.
  std::optional<TokenArray> mask;  // 0 for each token that is not to be predicted.
  std::optional<Examples> examples;
  bool has_pairs = false;  // Each chosen answer is followed by a rejected one, for DPO.
};

struct TokenFileOptions {
  std::optional<int64_t> width;  // Bytes per token, for a file that has no header.
  std::optional<int64_t> vocab_size;
  bool has_tokenizer = false;  // If true, reading a .txt file as bytes is an error.
  bool olmo_label_masks = true;
  bool follow_links = true;
  bool check_content = true;
  bool may_pack = true;  // If false, example offsets that are slow to read are left unread.
};

}  // namespace tessera
