// The interface that the planner implements to run ops on meta tensors. A Simulation models one
// device, and is told of each kernel and of what memory is used for. Ops reach it through launch.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>

#include "autograd/ops/launch.h"

namespace tessera {

// A Simulation is current on the thread that constructed it, until it is destroyed.
class Simulation {
 public:
  // Simulates a GPU of this compute capability, or a CPU if it is 0.
  explicit Simulation(int capability);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  virtual ~Simulation();

  static Simulation* Current();  // Null outside a simulation.
  int capability() const { return capability_; }

  // Called by Charge, TagMemory and NoteAssumption of launch.h, respectively.
  virtual void Spend(const Cost& cost) = 0;
  virtual void Label(const at::Storage& storage, MemoryUse use) = 0;
  virtual void Assume(const std::string& sentence) = 0;

  // For side_copy.h. CopyAside calls `run` as if the copy of `bytes` had just ended, and returns
  // that time, for which WaitUntil makes the device wait.
  virtual double CopyAside(double bytes, bool to_host, const std::function<void()>& run) = 0;
  virtual void WaitUntil(double time) = 0;

  // The standard deviation of the experts' loads, over their mean.
  virtual double expert_spread() const = 0;

 private:
  int capability_;
  Simulation* outer_;
};

}  // namespace tessera
