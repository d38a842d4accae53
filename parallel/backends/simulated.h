// A backend for one rank that plays alone. It moves nothing, and only lets time pass.
//
// What other ranks would have sent is zeros, and what is reduced in place stays as it is.
#pragma once

#include <memory>

#include "parallel/backend.h"
#include "parallel/network.h"

namespace tessera {

// `now` is the rank's clock, which a wait moves on to the end of its call.
std::shared_ptr<Backend> MakeSimulatedBackend(Membership membership, const Network& network,
                                              std::shared_ptr<double> now);

}  // namespace tessera
