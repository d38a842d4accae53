// Descriptions of shards, without their values, which ranks exchange before they save or load.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "parallel/shard.h"

namespace tessera {

struct ShardMetadata {
  bool operator==(const ShardMetadata&) const = default;

  std::string name;
  Region region;
  at::ScalarType dtype = at::kFloat;
  size_t shard = 0;  // The index in its rank's Shards.
};

using ShardList = std::vector<ShardMetadata>;

// Throws if a shard's number of values differs from the size of its region.
ShardList MetadataOf(const Shards& shards);

// Collectives. GatherMetadata returns every rank's list on the first rank. ScatterMetadata sends
// each rank its list from the first rank's `by_rank`.
std::vector<ShardList> GatherMetadata(const Group& group, const ShardList& own);
ShardList ScatterMetadata(const Group& group, const std::vector<ShardList>& by_rank);

// Returns the metadata of one shard of each tensor, by name. It is an error if the shards of a
// tensor disagree on its whole shape or its dtype.
absl::StatusOr<std::map<std::string, ShardMetadata>> ByName(const std::vector<ShardList>& by_rank);

}  // namespace tessera
