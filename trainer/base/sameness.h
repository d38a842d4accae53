// Checks that the ranks of a job were all given the same.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "parallel/group.h"

namespace tessera {

// Gives every rank an error that names the first of the `facts` in which one differs from the first
// rank. A collective.
absl::Status CheckSameOnAll(const Group& everyone, const std::map<std::string, std::string>& facts);

}  // namespace tessera
