// llm.c's token files: a header, and the tokens of GPT-2 in 16 bits or of Llama 3 in 32.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"
#include "trainer/data/token_file.h"

namespace tessera {

// By a file's first bytes.
bool IsLlmC(std::string_view head);

absl::StatusOr<TokenFile> ParseLlmC(const DataFile& file);

}  // namespace tessera
