// A c10d engine for the fake GPU that behaves as ProcessGroupNCCL does at its least forgiving:
//
// - A blocking call gives a null Work, as do a message inside a batch and an empty batch.
// - Messages match by order, whatever their tag, and must be in a batch.
// - Tensors must be contiguous, on the bound device, and of a dtype that NCCL knows.
// - It refuses what NCCL would do inexactly: a sum of 16-bit floats, and a floating-point extreme.
// - Outputs are poison until the wait, and inputs may not change before it.
// - Ranks must connect and launch on the communicators that they share in one order.
// - An engine must be shut down or aborted before it is dropped.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "parallel/backend.h"

namespace tessera {

// All ranks of a job share one StrictNccl. It must outlive their groups.
class StrictNccl {
 public:
  // Returns a backend that wraps the engine in the same adapter as real NCCL.
  std::shared_ptr<Backend> Connect(const c10::intrusive_ptr<c10d::Store>& store,
                                   const Membership& membership, at::Device device);

  // Call it after the job has ended. Describes the violations that could not be thrown when they
  // happened, or returns an empty string.
  std::string BrokenRules() const;
  int aborts() const { return aborts_; }

 private:
  class Engine;

  mutable std::mutex mutex_;
  std::map<int, std::vector<Membership>> launches_;  // By rank of the job.
  std::string broken_;
  int aborts_ = 0;
};

}  // namespace tessera
