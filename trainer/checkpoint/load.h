// Fills a state from stored tensors, whatever layout stored them.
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
  // For the stored names. A tensor of the state whose name a rule skips need not be stored.
  TensorRules rules;
  // Nor need one for whose name this holds.
  std::function<bool(const std::string&)> may_be_missing;
  // The first rank reads for all, and only it needs the stored tensors.
  bool first_rank_reads = false;
};

// A collective. Each rank reads just its own elements, a chunk at a time, and floating-point values
// take the dtype of the state. A missing, extra or misshapen tensor is an error, before anything is
// changed. Returns the names in the state that were left as they were.
absl::StatusOr<std::set<std::string>> LoadShards(const Group& group, const StoredTensors& stored,
                                                 const Shards& state,
                                                 const LoadOptions& options = {});

}  // namespace tessera
