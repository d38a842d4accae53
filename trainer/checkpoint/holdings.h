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

struct Holding {
  bool operator==(const Holding&) const = default;

  std::string name;
  Region region;
  at::ScalarType dtype = at::kFloat;
  size_t shard = 0;  // Its place among its rank's shards.
};

using Holdings = std::vector<Holding>;

// Throws if a shard has not as many values as its region.
Holdings HoldingsOf(const Shards& shards);

// Collectives. The first rank gets, or gives, the holdings of each rank.
std::vector<Holdings> GatherHoldings(const Group& group, const Holdings& own);
Holdings ScatterHoldings(const Group& group, const std::vector<Holdings>& by_rank);

// One holding of each name. It is an error if those of a name differ in whole shape or in dtype.
absl::StatusOr<std::map<std::string, Holding>> ByName(const std::vector<Holdings>& by_rank);

}  // namespace tessera
