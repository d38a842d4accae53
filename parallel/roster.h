// How a job's ranks join through the store. Each writes what its host is like. Only the last to
// arrive reads all of that, and writes back to each rank the little that it needs.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/host.h"
#include "parallel/world_options.h"

namespace tessera {

// What one rank learns of the job.
struct Roster {
  // Blocks until all ranks have called it, or for the store's timeout.
  static absl::StatusOr<Roster> Join(c10d::Store& store, int rank, int size, const Host& own,
                                     const WorldOptions& options);

  std::vector<int> hosts = {0};  // By rank. Hosts are numbered in the order of their lowest ranks.
  int ranks_on_own_cores = 1;
  std::optional<int> gpu;  // See DevicePlan.
  bool nccl = false;
};

// Returns the error for ranks that have not set their key `stem`/RANK in time. One of the ranks
// that call it looks for those, and tells the others.
absl::Status NameMissingRanks(c10d::Store& store, const std::string& stem, int size);

}  // namespace tessera
