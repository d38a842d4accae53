// The transport for CPU tensors among the ranks of one host.
//
// Data passes through two small slots per rank, so the shared memory does not grow with the
// tensors. Ranks that make different calls get an error that shows both calls.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/status/statusor.h"
#include "parallel/backends/threaded.h"

namespace tessera {

// A collective: all members call it together, with a store whose keys no other group uses. Either
// all succeed or all fail. With `spin`, a rank that has to wait polls briefly; without, it sleeps
// at once.
absl::StatusOr<std::unique_ptr<Transport>> ConnectSharedMemory(c10d::Store& store,
                                                               const Membership& membership,
                                                               bool spin);

}  // namespace tessera
