// Which rank writes which part of a state: each element once, and every rank about as much.
//
// It follows from the ranks' shards alone, so it knows nothing of the layout that made them.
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

// Names and dtypes are those to be stored. Each list has the wider dtypes first, and then goes by
// name.
struct WritePlan {
  // A collective. It is an error if no rank holds some element.
  static absl::StatusOr<WritePlan> Create(const Group& group, const ShardList& held,
                                          const TensorRules& rules);

  // A flat view of `state` for each of `own`.
  std::vector<at::Tensor> Select(const Shards& state) const;

  ShardList own;

  // On the first rank only.
  std::vector<ShardList> by_rank;
  std::vector<SafetensorsEntry> tensors;
  std::map<std::string, std::string> renamed_from;
};

}  // namespace tessera
