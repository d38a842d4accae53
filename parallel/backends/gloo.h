// The transport for CPU tensors between hosts: Gloo, over TCP.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/backends/threaded.h"

namespace tessera {

// A collective: all members call it together, with a store whose keys no other group uses. With
// `one_host` it listens on the loopback only. Otherwise it listens on GLOO_SOCKET_IFNAME if that is
// set, or on the address from which this host reaches the store, or failing that on the host name's
// address.
std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const Membership& membership, bool one_host);

// The same with the transport of sparse.h. It connects nothing yet, and so waits for no member.
std::unique_ptr<Transport> ConnectGlooSparsely(const c10::intrusive_ptr<c10d::Store>& store,
                                               const Membership& membership, bool one_host);

}  // namespace tessera
