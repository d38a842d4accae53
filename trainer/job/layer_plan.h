// Gives the layers of any model their styles, and turns on overlap and fp8 in them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/layers/style.h"
#include "models/model.h"
#include "parallel/group.h"

namespace tessera {

// The fields are those of configs/config.proto, which describes them.
struct LayerPlan {
  struct Rule {
    std::string pattern;
    Style style;
  };

  // To a model that has no values yet. `scales` spans all ranks that run it. Returns the names of
  // the weights that are now multiplied in fp8.
  absl::StatusOr<std::set<std::string>> ApplyTo(Model& model, const Group& tensor,
                                                const Group& scales) const;

  std::vector<Rule> rules;
  bool async = false;
  bool fp8 = false;
  std::vector<std::string> fp8_skipped;
};

}  // namespace tessera
