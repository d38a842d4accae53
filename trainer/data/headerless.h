// Files of bare little-endian tokens, as OLMo and nanoGPT write them. Nothing in one states its
// width.
//
// Read too wide, its ids fall outside the vocabulary. Read too narrow they do not, but every second
// one is then the upper half of an id, and so next to nothing.
#pragma once

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"
#include "trainer/data/token_file.h"

namespace tessera {

// Checks the width that is given, or infers it if only one can be right.
absl::StatusOr<TokenFile> ParseHeaderless(const MappedFile& file, const TokenFileOptions& options);

}  // namespace tessera
