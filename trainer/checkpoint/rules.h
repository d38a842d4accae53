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
  std::string pattern;  // A * stands for any text, and takes as little as it can.
  std::string rename;   // Its n-th * stands for what the pattern's n-th took. Empty keeps the name.
  bool skip = false;
  std::optional<at::ScalarType> cast;  // For floating-point tensors.

  bool operator==(const TensorRule&) const = default;
};

// The first that matches a name applies to it.
using TensorRules = std::vector<TensorRule>;

struct RuleMatch {
  std::string name;
  bool skip = false;
  std::optional<at::ScalarType> cast;
};

RuleMatch Apply(const TensorRules& rules, const std::string& name);

// Each rule must do something, and apply to one of `names`.
absl::Status CheckRules(const TensorRules& rules, const std::set<std::string>& names);

}  // namespace tessera
