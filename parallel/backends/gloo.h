// The transport for CPU tensors between hosts: Gloo, over TCP.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/backends/threaded.h"

namespace tessera {

// Where a group listens. A Gloo device is a listening socket and a thread, which moves the bytes of
// its groups and wakes 100 times a second even if they are idle.
struct GlooDevice {
  // With this it listens on the loopback only. Otherwise it listens on GLOO_SOCKET_IFNAME if that
  // is set, or on the address from which this host reaches the store, or failing that on the host
  // name's address.
  bool one_host = false;
  // With the other groups of this process that also say so.
  bool is_shared = false;
};

// A collective: all members call it together, with a store whose keys no other group uses.
std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const Membership& membership, GlooDevice device);

// The same with the transport of sparse.h. It connects nothing yet, and so waits for no member.
std::unique_ptr<Transport> ConnectGlooSparsely(const c10::intrusive_ptr<c10d::Store>& store,
                                               const Membership& membership, GlooDevice device);

}  // namespace tessera
