// Small collectives by which the ranks of a job take one decision.
#pragma once

#include <absl/status/status.h>

#include <string>

#include "parallel/group.h"

namespace tessera {

// Gives every rank the text of member `root`.
std::string BroadcastText(const Group& group, std::string text, int root);

// Gives every rank the error of the first rank that has one.
absl::Status Agree(const Group& group, const absl::Status& own);

}  // namespace tessera
