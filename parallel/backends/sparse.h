// The transport for CPU tensors in a large group. A full mesh would take a socket for each member
// on each member, so this connects two members only when they first have something to send.
//
// Small collectives, with which a job agrees on things, follow a binomial tree.
#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/backends/threaded.h"

namespace tessera {

struct SparseConnections {
  // Returns an engine of two ranks, which are this member and `peer` in their order.
  std::function<c10::intrusive_ptr<c10d::Backend>(int peer)> pair;
  // A collective, for the first call that has a block for each member or needs the bandwidth.
  std::function<std::unique_ptr<Transport>()> mesh;
};

std::unique_ptr<Transport> MakeSparseTransport(const Membership& membership,
                                               SparseConnections connect);

}  // namespace tessera
