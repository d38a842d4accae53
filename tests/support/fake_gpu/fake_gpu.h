// A GPU on a machine that has none. Tessera takes the branches for it that it takes for a real one.
// Our kernels' own source runs on it under an emulator, the libtorch calls that only CUDA has go to
// stand-ins that enforce their rules, and all else to the CPU's kernels. Like a GPU it refuses to
// mix its tensors with the CPU's, it can tell when the host would wait, and it captures graphs.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>

namespace tessera::fake_gpu {

c10::Device Device();

// While one lives, the whole process has this card in place of an H100.
struct Card {
  int capability = 90;
  int64_t memory_bytes = int64_t{80} << 30;
  // Is told of each of our kernels, such as "Norm", and of each stand-in, such as "_grouped_mm". It
  // may throw. If it returns false, a kernel is left out, and a stand-in's first result is zeros.
  std::function<bool(const std::string& call)> on_call;
};

class UsingCard {
 public:
  explicit UsingCard(Card card);
  UsingCard(const UsingCard&) = delete;
  UsingCard& operator=(const UsingCard&) = delete;
  ~UsingCard();

 private:
  Card outer_;
};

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
