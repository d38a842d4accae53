// Shards without their values: what ranks tell each other before they save or load.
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
  size_t shard = 0;  // Its place among its rank's shards.
};

using ShardList = std::vector<ShardMetadata>;

// Throws if a shard has not as many values as its region.
ShardList MetadataOf(const Shards& shards);

// Collectives. The first rank gets, or gives, the holdings of each rank.
std::vector<ShardList> GatherMetadata(const Group& group, const ShardList& own);
ShardList ScatterMetadata(const Group& group, const std::vector<ShardList>& by_rank);

// One holding of each name. It is an error if those of a name differ in whole shape or in dtype.
absl::StatusOr<std::map<std::string, ShardMetadata>> ByName(const std::vector<ShardList>& by_rank);

}  // namespace tessera
