// Finds the folder of a model that is named by a path or by an id on the Hugging Face Hub.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/world.h"

namespace tessera {

struct ModelPlace {
  std::string folder;
  // Both are empty for a local folder.
  std::string hub_id;
  std::string commit;
};

// Whether `name` has the form OWNER/NAME, and nothing on disk is called OWNER. So a local path
// wins, and a mistyped path under an existing folder is not looked up on the Hub.
bool IsHubId(const std::string& name);

bool IsCommit(const std::string& revision);

// What of a model on the Hub the ranks need.
enum class Fetch : uint8_t { kNoWeights, kWeightsOnFirstRank, kWeights };

// Both are collectives. Download takes `revision`, or "main" if that is empty, from the cache or
// else from the Hub. Locate does so only for a hub id.
absl::StatusOr<ModelPlace> Download(World& world, const std::string& id,
                                    const std::string& revision, Fetch fetch);
absl::StatusOr<ModelPlace> Locate(World& world, const std::string& name,
                                  const std::string& revision, Fetch fetch);

}  // namespace tessera
