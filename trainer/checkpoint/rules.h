// Rules that rename, skip or cast tensors on their way to or from a checkpoint.
//
//   {{.pattern = "optimizer/*", .skip = true}, {.pattern = "old.*", .rename = "new.*"}}
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

struct TensorRule {
  std::string pattern;  // A * matches any text, as little as possible.
  // Its n-th * expands to what the pattern's n-th * matched. Empty keeps the name.
  std::string rename;
  bool skip = false;
  std::optional<at::ScalarType> cast;  // For floating-point tensors.

  bool operator==(const TensorRule&) const = default;
};

// Only the first rule that matches a name applies to it.
using TensorRules = std::vector<TensorRule>;

struct RuleMatch {
  std::string name;
  bool skip = false;
  std::optional<at::ScalarType> cast;
};

// Returns what the rules make of the tensor `name`: its new name, and whether to skip or cast it.
RuleMatch Apply(const TensorRules& rules, const std::string& name);

// Checks that each rule either skips, or renames or casts, and applies to at least one of `names`.
absl::Status CheckRules(const TensorRules& rules, const std::set<std::string>& names);

}  // namespace tessera
