// Small collectives by which the ranks of a job take one decision.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "parallel/group.h"

namespace tessera {

// Gives every rank the text of member `root`.
std::string BroadcastText(const Group& group, std::string text, int root);

// The first rank gets the text of each, and the others nothing.
std::vector<std::string> GatherTexts(const Group& group, const std::string& own);

// Each rank gets its own of the first rank's `texts`.
std::string ScatterTexts(const Group& group, const std::vector<std::string>& texts);

// Gives every rank the CPU tensors of all. Of those with one name, the first rank's counts.
std::map<std::string, at::Tensor> MergeTensors(const Group& group,
                                               std::map<std::string, at::Tensor> own);

// Gives every rank the error of the first rank that has one.
absl::Status Agree(const Group& group, const absl::Status& own);

// The first rank alone calls `make`, and every rank gets the outcome.
absl::StatusOr<std::string> FromFirstRank(const Group& group,
                                          const std::function<absl::StatusOr<std::string>()>& make);

// Gives every rank an error that names the first of the `facts` in which one differs from the first
// rank. A collective.
absl::Status CheckSameOnAll(const Group& everyone, const std::map<std::string, std::string>& facts);

}  // namespace tessera
