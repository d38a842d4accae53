// Small collectives with which the ranks of a job share text and agree on a decision or an error.
//
//   TESSERA_RETURN_IF_ERROR(Agree(group, own_status));  // All ranks return, or none does.
//
// Every function here is a collective: all ranks of the group must call it. Ranks are numbered
// within the group.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "parallel/group.h"

namespace tessera {

// Returns the `text` of rank `root` on every rank.
std::string BroadcastText(const Group& group, std::string text, int root);

// Returns every rank's text, in rank order, on rank 0. Returns an empty vector on the other ranks.
std::vector<std::string> GatherTexts(const Group& group, const std::string& own);

// Returns element i of rank 0's `texts` on rank i.
std::string ScatterTexts(const Group& group, const std::vector<std::string>& texts);

// Has rank 0 hear from all ranks at once. In a large group that connects them, which is much faster
// than by the messages that they then exchange one by one.
void ConnectToFirstRank(const Group& group);

// Returns the union of all ranks' CPU tensors on every rank. If several ranks have a tensor of the
// same name, the lowest rank's is kept.
std::map<std::string, at::Tensor> MergeTensors(const Group& group,
                                               std::map<std::string, at::Tensor> own);

// Returns, on every rank, the error of the lowest rank that has one, or OK if none has.
absl::Status Agree(const Group& group, const absl::Status& own);

// Only rank 0 calls `make`. Every rank returns its text or its error.
absl::StatusOr<std::string> FromFirstRank(const Group& group,
                                          const std::function<absl::StatusOr<std::string>()>& make);

// Checks that all ranks have the same `facts`. If not, every rank returns an error that names the
// first fact in which a rank differs from rank 0.
absl::Status CheckSameOnAll(const Group& everyone, const std::map<std::string, std::string>& facts);

}  // namespace tessera
