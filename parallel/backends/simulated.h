// A backend for simulating one rank of a job without its peers. It moves no data, and only advances
// a simulated clock by the time that a Network predicts for each call.
//
// Data that other ranks would have sent is zeros, and a tensor that is reduced in place keeps its
// values.
#pragma once

#include <memory>

#include "parallel/backend.h"
#include "parallel/network.h"

namespace tessera {

// `now` is the rank's simulated clock, in seconds. Waiting for a call advances it to the call's
// end.
std::shared_ptr<Backend> MakeSimulatedBackend(Membership membership, const Network& network,
                                              std::shared_ptr<double> now);

}  // namespace tessera
