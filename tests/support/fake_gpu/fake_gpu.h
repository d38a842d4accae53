// A fake GPU, for testing the GPU's code paths on a machine that has none. Tessera's CUDA kernels
// run from their own source under an emulator. CUDA-only libtorch calls go to stand-ins that
// enforce libtorch's rules, and all other calls go to the CPU's kernels. Like a real GPU it refuses
// to mix its tensors with the CPU's and captures graphs. It can also detect host synchronization.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>

namespace tessera::fake_gpu {

c10::Device Device();

// The GPU to imitate. While a UsingCard lives, its Card replaces the default H100 in the whole
// process.
struct Card {
  int capability = 90;
  int64_t memory_bytes = int64_t{80} << 30;
  int64_t cudnn_version = 91900;
  // Called with the name of each kernel, such as "Norm", and of each stand-in, such as
  // "_grouped_mm", to inject faults. It may throw. If it returns false, a kernel is skipped, and a
  // stand-in's first result is zeros.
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

// While `on`, the calling thread throws wherever it would synchronize with the device.
void ForbidWaits(bool on);

// A scope for code that plays the device's part, and may therefore read device memory.
class OnDevice {
 public:
  OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();
};

}  // namespace tessera::fake_gpu
