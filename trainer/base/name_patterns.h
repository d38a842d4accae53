// Chooses modules, stages or parameters by patterns, in which * stands for any text.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

// Those of `names` that a pattern matches, or that lie in a module that it matches. It is an error,
// of `field`, if a pattern chooses none. `what` describes the names.
absl::StatusOr<std::set<std::string>> ChooseNames(std::string_view field,
                                                  const std::vector<std::string>& patterns,
                                                  const std::vector<std::string>& names,
                                                  std::string_view what);

}  // namespace tessera
