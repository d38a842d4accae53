// Wraps libtorch's ProcessGroupNCCL as a Backend.
#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/backend.h"

namespace tessera::cuda {

// Creates the communicator at once, and so waits for all members. No two members may use the same
// GPU.
//
// A call that outlasts the timeout cannot throw, as the host never waits for it. libtorch's
// watchdog then ends the process, naming the group and the call.
std::shared_ptr<Backend> ConnectNccl(const c10::intrusive_ptr<c10d::Store>& store,
                                     const Membership& membership, c10::Device device);

// Throws unless Tessera and libtorch were compiled with the nccl.h of the same NCCL version. The
// memory layout of ProcessGroupNCCL depends on that header.
void CheckNcclHeader();

}  // namespace tessera::cuda
