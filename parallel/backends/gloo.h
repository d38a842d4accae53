// The transport for CPU tensors between hosts: Gloo, over TCP.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/backends/threaded.h"

namespace tessera {

// All members call it together, with a store whose keys are the group's own. On `one_host` it
// listens on loopback only; otherwise on GLOO_SOCKET_IFNAME, or else on the host name's address.
std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const Membership& membership, bool one_host);

}  // namespace tessera
