// The transport for CPU tensors among the ranks of one host.
//
// Data passes through two small slots a rank, so its memory does not grow with the tensors. Ranks
// that make different calls get an error that shows both.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/status/statusor.h"
#include "parallel/backends/threaded.h"

namespace tessera {

// All members call it together, with a store whose keys are the group's own. All succeed or none.
// Without `spin`, a rank that has to wait sleeps at once.
absl::StatusOr<std::unique_ptr<Transport>> ConnectSharedMemory(c10d::Store& store,
                                                               const Membership& membership,
                                                               bool spin);

}  // namespace tessera
