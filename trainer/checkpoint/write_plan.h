// Decides which rank writes which part of a state, so that each element is written once and all
// ranks write about the same number of bytes.
//
// The plan is computed from the ranks' shards alone, and knows nothing of the parallel layout.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/checkpoint/rules.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/checkpoint/shard_metadata.h"

namespace tessera {

// Names and dtypes are as they will be stored, after the rules. Each list is sorted by dtype,
// widest first, and then by name.
struct WritePlan {
  // A collective. `held` describes this rank's shards. It is an error if some element of a tensor
  // is on no rank.
  static absl::StatusOr<WritePlan> Create(const Group& group, const ShardList& held,
                                          const TensorRules& rules);

  // Returns the values of each piece in `own`, as a flat view of `state`.
  std::vector<at::Tensor> Select(const Shards& state) const;

  // The pieces that this rank writes.
  ShardList own;

  // The remaining fields are set on the first rank only.
  std::vector<ShardList> by_rank;
  std::vector<SafetensorsEntry> tensors;
  std::map<std::string, std::string> renamed_from;
};

}  // namespace tessera
