// NumPy's .npy format, for arrays of integers or booleans.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "trainer/data/token_array.h"

namespace tessera {

// By a file's first bytes.
bool IsNumpy(std::string_view head);

// An array of several dims is read row after row.
absl::StatusOr<TokenArray> ParseNumpy(const DataFile& file);

}  // namespace tessera
