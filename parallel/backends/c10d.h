// Wraps libtorch's c10d backends, Gloo and NCCL, as a Transport or a Backend. They are called
// "engines" here, to tell them from Tessera's Backend. C10dAdapter translates the calls for both.
// Data that is only moved, not reduced, travels as bytes, so every dtype works.
#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/backend.h"
#include "parallel/backends/threaded.h"

namespace tessera {

// For an engine like Gloo, whose waits block the host.
std::unique_ptr<Transport> MakeC10dTransport(c10::intrusive_ptr<c10d::Backend> engine);

// For an engine like NCCL, which runs on device streams. Connects the engine on `device` at once.
// The calling thread launches each call, so all ranks launch in program order, and a wait blocks
// only the current stream, not the host.
std::shared_ptr<Backend> MakeStreamBackend(c10::intrusive_ptr<c10d::Backend> engine,
                                           Membership membership, c10::Device device);

}  // namespace tessera
