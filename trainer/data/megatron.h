// Megatron's token files: a .bin of bare tokens, and an .idx with their type and their documents.
#pragma once

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"
#include "trainer/data/token_file.h"

namespace tessera {

bool IsMegatronIndex(const MappedFile& file);

absl::StatusOr<TokenFile> ParseMegatron(const MappedFile& tokens, const MappedFile& index);

}  // namespace tessera
