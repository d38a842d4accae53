// What the planner implements to run ops on meta tensors: it stands for a device, and is told of
// each kernel and of what memory holds. Ops reach it through launch.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "autograd/ops/launch.h"

namespace tessera {

// While one lives, it serves the thread that made it.
class Simulation {
 public:
  // Of a GPU with this compute capability, or with 0 of a CPU.
  explicit Simulation(int capability);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  virtual ~Simulation();

  static Simulation* Current();  // Null outside a plan.
  int capability() const { return capability_; }

  virtual void Spend(const Cost& cost) = 0;
  virtual void Label(const at::Storage& storage, MemoryUse use) = 0;
  virtual void Assume(const std::string& sentence) = 0;

 private:
  int capability_;
  Simulation* outer_;
};

}  // namespace tessera
