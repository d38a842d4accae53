// Megatron's token files: a .bin of bare tokens, and an .idx with their type and their documents.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"
#include "trainer/data/token_file.h"

namespace tessera {

// By a file's first bytes.
bool IsMegatronIndex(std::string_view head);

absl::StatusOr<TokenFile> ParseMegatron(const DataFile& tokens, const DataFile& index);

}  // namespace tessera
