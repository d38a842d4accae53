// A device that is not the CPU, on a machine that has nothing else. It computes with the CPU's
// kernels, but like a GPU it refuses to mix its tensors with the CPU's, and it can tell when the
// host would wait.
#pragma once

#include <c10/core/Device.h>

namespace tessera::fake_gpu {

c10::Device Device();

// While it is on, the calling thread throws where it would wait for the device.
void ForbidWaits(bool on);

// Marks work that the device does by itself, and that may therefore read its memory.
class OnDevice {
 public:
  OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();
};

}  // namespace tessera::fake_gpu
