// The parsers of token files: NumPy's format, Megatron's, llm.c's, and files with no header.
#pragma once

#include <string_view>
#include "absl/status/statusor.h"
#include "trainer/data/tokens/token_array.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

// By a file's first bytes.
bool IsNumpy(std::string_view head);

// An array of several dims is read row after row.
absl::StatusOr<TokenArray> ParseNumpy(const DataFile& file);

// By a file's first bytes.
bool IsMegatronIndex(std::string_view head);

absl::StatusOr<TokenFile> ParseMegatron(const DataFile& tokens, const DataFile& index);

// By a file's first bytes.
bool IsLlmC(std::string_view head);

absl::StatusOr<TokenFile> ParseLlmC(const DataFile& file);

// Refuses a given width that the content contradicts. Without one, it infers the width only if the
// name is that of a token file and the content leaves no doubt.
absl::StatusOr<TokenFile> ParseHeaderless(const DataFile& file, const TokenFileOptions& options);

}  // namespace tessera
