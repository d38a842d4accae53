// Finds files of tokens, and opens them. A file's format is known by its content, and opening it
// reads only a little of it. docs/data.md lists the formats.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

// Expands `patterns` in order, sorting the matches of each by name. A pattern is a file name or a
// glob, may begin with ~, and must match something. A folder named ** stands for any folders, or
// none. A glob skips sidecars (masks and indices),
// unless it matches nothing else.
absl::StatusOr<std::vector<std::string>> FindDataFiles(const std::vector<std::string>& patterns);

// Whether the file's name says that it holds text, records or a table, for a tokenizer.
bool IsUntokenized(const std::string& name);

absl::StatusOr<std::vector<TokenFile>> OpenTokenFiles(const std::vector<std::string>& patterns,
                                                      const TokenFileOptions& options = {});

// The error for training a model that has a tokenizer on raw bytes. It follows the text's name.
inline constexpr const char* kNeedsTokens =
    " would be read as bytes, but the model has a tokenizer. List your text or chats in "
    "data.files, or token files from `tessera tokenize`.";

}  // namespace tessera
