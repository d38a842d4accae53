// Runs the real code on tensors without storage, to learn what it would hold and how long it would
// take.
//
// On the meta device an op allocates and saves what it would on the simulated one, and only its
// arithmetic is replaced by a cost. libtorch's own operations need aten_rules.h too.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <string>

namespace tessera {

// Of one launch of a kernel.
struct Cost {
  // Each has its own share of a device's peak.
  enum class Kind : uint8_t {
    kPass,
    kProduct,
    kGroupedMatmul,
    kAttention,  // On a CPU, or by the memory-efficient back end.
    kCudnnAttention,
    kFlashAttention,
    kLineAttention,
  };

  Kind kind = Kind::kPass;
  double flops = 0;
  at::ScalarType dtype = at::kFloat;  // Of the factors.
  double bytes = 0;                   // Read and written.
};

// While one lives, it serves the calling thread.
class Simulation {
 public:
  enum Use : uint8_t { kWeights, kGradients, kOptimizer, kActivations, kBuffers };

  // Of a GPU of this compute capability, or with 0 of a CPU.
  explicit Simulation(int capability);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  virtual ~Simulation();

  static Simulation* Current();
  int capability() const { return capability_; }

  // These leave real tensors alone.

  static bool Has(const at::Tensor& x) { return x.is_meta() && Current() != nullptr; }
  // The type of device that `device` is, or stands for.
  static at::DeviceType TypeOf(at::Device device);
  // Whether a kernel over these tensors, of which all but the first may be undefined, is only to be
  // paid for. If so, it now is.
  static bool Skips(std::initializer_list<at::Tensor> touched, Cost cost = {});
  // Says what the memory behind `x` is for. It is for activations unless it is marked.
  static void Mark(const at::Tensor& x, Use use);

  // What a pass over `x` touches, which for an expanded tensor is less than its size.
  static double BytesOf(const at::Tensor& x);

  virtual void Spend(const Cost& cost) = 0;
  // Notes a guess that took the place of values.
  virtual void Assume(const std::string& sentence) = 0;

 private:
  virtual void Label(const at::Storage& storage, Use use) = 0;

  int capability_;
  Simulation* outer_;
};

}  // namespace tessera
