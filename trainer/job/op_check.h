// Holds the forms of ops to their references, which run on the CPU in float64.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "autograd/ops/forms.h"
#include "base/format.h"
#include "parallel/group.h"

namespace tessera {

// One form of an op, on one device and in the dtype that the op gets.
struct Trial {
  std::vector<ops::Form> Forms() const { return ops::FormsOf(use.op, {device, dtype, use.width}); }

  // The largest relative error in its small case's results and gradients. It is an error if the
  // form throws, or differs by more than rounding explains.
  absl::StatusOr<double> Error(ops::Form form) const;

  // What it does in a second on a large case. The bytes are those of its inputs and results.
  struct Rate {
    double flops;  // 0 if memory bounds it.
    double bytes;
  };
  Rate Measure(ops::Form form) const;

  ops::OpUse use;
  at::Device device;
  at::ScalarType dtype;
};

// What a job is about to run on a GPU.
struct KernelNeeds {
  std::vector<ops::OpUse> uses;  // By the module, so an op is there once for each layer.
  at::Device device;
  at::ScalarType dtype;
  int64_t samples;  // Of a micro-batch.
  int64_t length;
  bool recomputes;
};

// Withdraws from the whole process each form that fails on any of the ranks, until one passes that
// also fits in memory. It gives lines on the forms in use, and on those that gave way. It is an
// error if an op has none left. It is a collective, in which all ranks must have the same needs.
absl::StatusOr<Facts> SettleForms(const Group& everyone, const KernelNeeds& needs);

// A form that has passed is not tried again in the process. This forgets that, and puts all
// withdrawn forms back.
void ForgetTrials();

}  // namespace tessera
