// A file of tokens in memory, whatever its format.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "trainer/data/token_array.h"

namespace tessera {

struct TokenFile {
  // Where the examples begin, as another file has it. That is not checked yet.
  struct Examples {
    std::string source;
    int64_t count = 0;
    std::function<int64_t(int64_t)> start;  // That of number `count` is the end of the last.
  };

  const std::string& name() const { return tokens.name(); }
  bool IsTarget(int64_t index) const { return !mask || (*mask)[index] != 0; }

  TokenArray tokens;
  std::string format;              // Empty for the bytes of a text.
  std::optional<TokenArray> mask;  // 0 for each token that is not to be predicted.
  std::optional<Examples> examples;
};

struct TokenFileOptions {
  std::optional<int64_t> width;  // Of the tokens of a file that has no header, in bytes.
  std::optional<int64_t> vocab_size;
  bool has_tokenizer = false;  // If the model has one, it has no use for bytes.
};

}  // namespace tessera
