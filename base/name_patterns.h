// Chooses modules, stages or parameters by patterns, in which * stands for any text.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

// What each * takes, which is as little as it can. Nothing if the pattern does not match.
std::optional<std::vector<std::string_view>> Match(std::string_view pattern, std::string_view name);
inline bool Matches(std::string_view pattern, std::string_view name) {
  return Match(pattern, name).has_value();
}

// Those of `names` that a pattern matches, or that lie in a module that it matches. It is an error,
// of `field`, if a pattern chooses none. `what` describes the names.
absl::StatusOr<std::set<std::string>> ChooseNames(std::string_view field,
                                                  const std::vector<std::string>& patterns,
                                                  const std::vector<std::string>& names,
                                                  std::string_view what);

}  // namespace tessera
