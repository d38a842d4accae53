// The parsers of token files: NumPy's format, Megatron's, llm.c's, and files with no header.
#pragma once

#include <string_view>
#include "absl/status/statusor.h"
#include "trainer/data/tokens/token_array.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

// IsNumpy, IsMegatronIndex and IsLlmC recognize a format by `head`, the file's first bytes.
bool IsNumpy(std::string_view head);

// A multidimensional array is flattened in row-major order.
absl::StatusOr<TokenArray> ParseNumpy(const DataFile& file);

// Whether `head` begins a Megatron .idx file.
bool IsMegatronIndex(std::string_view head);

absl::StatusOr<TokenFile> ParseMegatron(const DataFile& tokens, const DataFile& index);

// Whether `head` has one of llm.c's magic numbers.
bool IsLlmC(std::string_view head);

absl::StatusOr<TokenFile> ParseLlmC(const DataFile& file);

// Opens a raw array of token ids. It is an error if the content contradicts `options.width`.
// Without a width, it infers one, but only if the file has a suffix such as .bin and the content
// leaves no doubt.
absl::StatusOr<TokenFile> ParseHeaderless(const DataFile& file, const TokenFileOptions& options);

}  // namespace tessera
