// Files of bare little-endian tokens, as OLMo and nanoGPT write them. Nothing in one states its
// width.
//
// Read too wide, its ids mostly fall outside the vocabulary. Read too narrow they do not, but every
// second one is then the upper half of an id, and so next to nothing. Text, booleans and one-byte
// ids can give 16-bit ids inside the vocabulary, but their bytes do not behave as halves of ids.
#pragma once

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"
#include "trainer/data/token_file.h"

namespace tessera {

// Refuses a given width that the content contradicts. Without one, it infers the width only if the
// name is that of a token file and the content leaves no doubt.
absl::StatusOr<TokenFile> ParseHeaderless(const DataFile& file, const TokenFileOptions& options);

}  // namespace tessera
