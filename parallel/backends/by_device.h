// One group for tensors on a device and on the CPU.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "parallel/backend.h"

namespace tessera {

// Tensors on `device` go to `on_device`. CPU tensors and barriers go to `on_host`, and so never
// wait for the device. The order of calls holds within each of the two.
std::shared_ptr<Backend> SplitByDevice(std::shared_ptr<Backend> on_host, c10::Device device,
                                       std::shared_ptr<Backend> on_device);

// Carries a device's tensors as copies on the CPU. Starting a call waits for the device.
std::shared_ptr<Backend> ThroughHost(std::shared_ptr<Backend> on_host);

}  // namespace tessera
