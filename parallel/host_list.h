// Slurm's compressed lists of hosts, such as "gpu[01-04,7],rack[1-2]n[8-9],login".
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tessera {

// Returns the first host, which is "gpu01" for the list above. It is an error if any part of the
// list is malformed.
absl::StatusOr<std::string> FirstOfHostList(std::string_view list);

}  // namespace tessera
