// Measures the machines that a job is running on, with microbenchmarks.
#pragma once

#include <string>
#include <vector>

#include "configs/hardware.pb.h"
#include "parallel/world.h"

namespace tessera {

struct Calibration {
  // What each rank reaches, by rank. A link's rate is that with the faster of two neighbours, so
  // that a bad link slows only its own end. It is 0 for a rank that has no such link.
  struct Rates {
    std::string name;
    bool is_flops;  // Otherwise they are bytes a second.
    std::vector<double> by_rank;

    double Median() const;
    // The ranks below this `share` of the median.
    std::vector<int> Slow(double share) const;
  };

  config::Hardware hardware;  // Only the first rank's is complete.
  std::vector<Rates> rates;
};

// All ranks run the benchmarks at once, as they would in training. A collective, which takes about
// ten seconds for 15 rounds.
Calibration Calibrate(World& world, int rounds);

}  // namespace tessera
