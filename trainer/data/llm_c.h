// llm.c's token files: a header, and the tokens of GPT-2 in 16 bits or of Llama 3 in 32.
#pragma once

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"
#include "trainer/data/token_file.h"

namespace tessera {

bool IsLlmC(const MappedFile& file);

absl::StatusOr<TokenFile> ParseLlmC(const MappedFile& file);

}  // namespace tessera
