// Loads stored tensors into a sharded state, whatever parallel layout they were saved from.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "parallel/shard.h"
#include "trainer/checkpoint/rules.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

struct LoadOptions {
  // Applied to the stored names. If a rule skips a name in the state, that tensor need not be
  // stored.
  TensorRules rules;
  // Returns true for the names of further tensors in the state that need not be stored.
  std::function<bool(const std::string&)> may_be_missing;
  // The first rank reads and sends every rank's shards. Only that rank needs a valid `stored`.
  bool first_rank_reads = false;
  // Returns true for the names of stored tensors that the state need not have.
  std::function<bool(const std::string&)> may_be_extra;
};

// Fills `state` in place. A collective. Each rank reads only its own elements, a chunk at a time,
// and floating-point values are cast to the state's dtype. A missing, extra or wrongly shaped
// tensor is reported as an error before anything is changed. Returns the names of the tensors in
// `state` that were not loaded.
absl::StatusOr<std::set<std::string>> LoadShards(const Group& group, const StoredTensors& stored,
                                                 const Shards& state,
                                                 const LoadOptions& options = {});

}  // namespace tessera
