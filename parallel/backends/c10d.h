// libtorch's own communication engines, Gloo and NCCL, behind our interfaces. One adapter turns our
// calls into theirs. Whatever is only moved travels as bytes, so every dtype works.
#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/backend.h"
#include "parallel/backends/threaded.h"

namespace tessera {

// For an engine like Gloo, whose waits block the host.
std::unique_ptr<Transport> MakeC10dTransport(c10::intrusive_ptr<c10d::Backend> engine);

// For an engine like NCCL, which it connects on `device` at once. The calling thread launches each
// call, so all ranks launch in program order, and a wait holds up only the current stream.
std::shared_ptr<Backend> MakeStreamBackend(c10::intrusive_ptr<c10d::Backend> engine,
                                           Membership membership, c10::Device device);

}  // namespace tessera
