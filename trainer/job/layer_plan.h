// Applies `tensor.layer_plan`, `tensor.enable_async` and `fp8` to the layers of any model.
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

  // The model's parameters must not have values yet. `scales` is the group over which fp8 scales
  // are computed: all ranks of the pipeline stage. Returns the names of the weights whose matmuls
  // now run in fp8.
  absl::StatusOr<std::set<std::string>> ApplyTo(Model& model, const Group& tensor,
                                                const Group& scales) const;

  std::vector<Rule> rules;
  bool async = false;
  bool fp8 = false;
  std::vector<std::string> fp8_skipped;
};

}  // namespace tessera
