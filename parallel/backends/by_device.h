// Backends that let one group carry both device tensors and CPU tensors.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "parallel/backend.h"

namespace tessera {

// Returns a backend that sends calls on tensors of `device` to `on_device`. Calls on CPU tensors
// and barriers go to `on_host`, and so never wait for the device. Calls stay in order within each
// of the two backends, but not between them.
std::shared_ptr<Backend> SplitByDevice(std::shared_ptr<Backend> on_host, c10::Device device,
                                       std::shared_ptr<Backend> on_device);

// Returns a backend that stages device tensors through CPU copies, which `on_host` carries.
// Starting a call synchronizes with the device.
std::shared_ptr<Backend> ThroughHost(std::shared_ptr<Backend> on_host);

}  // namespace tessera
