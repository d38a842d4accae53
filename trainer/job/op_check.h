// Checks the implementations of ops against their references, which run on the CPU in float64, and
// turns off those that fail. A form (ops::Form) is one implementation of an op, such as cuDNN's.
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

// An op on one device and in one dtype, whose forms can be checked and timed.
struct Trial {
  std::vector<ops::Form> Forms() const { return ops::FormsOf(use.op, {device, dtype, use.width}); }

  // The largest relative error in the results and gradients of the op's small case. Returns an
  // error if the form throws, or differs by more than rounding explains.
  absl::StatusOr<double> Error(ops::Form form) const;

  // FLOPs and bytes per second on the op's large case. The bytes are those of its inputs and
  // results.
  struct Rate {
    double flops;  // 0 if the op is memory-bound.
    double bytes;
  };
  Rate Measure(ops::Form form) const;

  ops::OpUse use;
  at::Device device;
  at::ScalarType dtype;
};

// What a job is about to run on a GPU.
struct KernelNeeds {
  std::vector<ops::OpUse> uses;  // Listed by module, so an op appears once for each layer.
  at::Device device;
  at::ScalarType dtype;
  int64_t samples;  // Of a micro-batch.
  int64_t length;
  bool recomputes;
};

// Chooses a form for each op: the first that passes on all ranks and, if it is a fallback, fits in
// memory. The forms that fail are disabled for the whole process. Returns lines that describe the
// forms in use and the fallbacks. It is an error if an op has no form left. A collective: all ranks
// must pass the same `needs`.
absl::StatusOr<Facts> SelectForms(const Group& everyone, const KernelNeeds& needs);

// A form that has passed is not checked again in the same process. This clears that cache, and
// re-enables all disabled forms.
void ForgetTrials();

}  // namespace tessera
