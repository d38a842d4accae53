// Measures the machines that a job is running on, with microbenchmarks.
#pragma once

#include "configs/hardware.pb.h"
#include "parallel/world.h"

namespace tessera {

// All ranks work at once, as they would in training. It is a collective, of about ten seconds. Only
// the first rank's result is whole.
config::Hardware Calibrate(World& world);

}  // namespace tessera
