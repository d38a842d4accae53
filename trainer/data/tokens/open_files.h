// Finds files of tokens, and opens them. A file's format is known by its content, and opening it
// reads only a little of it. docs/data.md lists the formats.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

// The files that the patterns name, in their order and by name within each. A pattern is a file's
// name or a glob, may begin with ~, and must match something. A glob passes over masks and indices.
absl::StatusOr<std::vector<std::string>> FindDataFiles(const std::vector<std::string>& patterns);

absl::StatusOr<std::vector<TokenFile>> OpenTokenFiles(const std::vector<std::string>& patterns,
                                                      const TokenFileOptions& options = {});

// Why such a model gets no bytes, after the name of a text.
inline constexpr const char* kNeedsTokens =
    " would be read as bytes, but the model has a tokenizer. Turn your text into tokens with "
    "//tools:tokenize, and list those files.";

}  // namespace tessera
