// Measures the machines that a job is running on, with microbenchmarks.
#pragma once

#include "configs/hardware.pb.h"
#include "parallel/world.h"

namespace tessera {

// All ranks run the benchmarks at once, as they would in training. A collective, which takes about
// ten seconds. Only the first rank's result is complete.
config::Hardware Calibrate(World& world);

}  // namespace tessera
