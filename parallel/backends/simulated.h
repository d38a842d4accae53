// A backend for simulating one rank of a job without its peers. It moves no data, and only advances
// a simulated clock by the time that a Network predicts for each call.
//
// Data that other ranks would have sent is zeros, and a tensor that is reduced in place keeps its
// values.
#pragma once

#include <array>
#include <memory>

#include "parallel/backend.h"
#include "parallel/network.h"

namespace tessera {

// What all of a simulated rank's backends share. The times are in seconds.
struct SimulatedClock {
  double now = 0;  // Waiting for a call advances it to the call's end.
  double communicates_until = 0;
  std::array<double, 2> link_busy_until{};  // As in Network::Load.
};

std::shared_ptr<Backend> MakeSimulatedBackend(Membership membership, const Network& network,
                                              std::shared_ptr<SimulatedClock> clock);

}  // namespace tessera
