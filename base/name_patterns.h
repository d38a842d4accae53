// Chooses modules, stages or parameters by patterns, in which * stands for any text.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

// Returns the text that each * matches, taking the shortest match from left to right. Returns
// nullopt if the pattern does not match `name`.
std::optional<std::vector<std::string_view>> Match(std::string_view pattern, std::string_view name);
inline bool Matches(std::string_view pattern, std::string_view name) {
  return Match(pattern, name).has_value();
}

// Returns the `names` that a pattern matches, or that lie inside a module that a pattern matches.
// It is an error if a pattern selects no name. That error names the config's `field`, and describes
// the names as `what`.
absl::StatusOr<std::set<std::string>> ChooseNames(std::string_view field,
                                                  const std::vector<std::string>& patterns,
                                                  const std::vector<std::string>& names,
                                                  std::string_view what);

}  // namespace tessera
