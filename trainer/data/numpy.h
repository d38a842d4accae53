// NumPy's .npy format, for arrays of integers or booleans.
#pragma once

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"

namespace tessera {

bool IsNumpy(const MappedFile& file);

// An array of several dims is read row after row.
absl::StatusOr<TokenArray> ParseNumpy(const MappedFile& file);

}  // namespace tessera
