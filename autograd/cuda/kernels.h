// The arguments of our GPU kernels. Each does to whole matrices what its namesake in
// autograd/ops/kernels does on a CPU, in float32 and with one rounding.
//
// A kernel's matrices have one shape and dtype and adjacent columns, and are not empty.
#pragma once

#include <cstdint>
#include <variant>

#include "autograd/ops/kernels/adamw_factors.h"
#include "autograd/ops/kernels/matrix.h"
#include "autograd/philox.h"

namespace tessera::gpu {

using kernels::Matrix;

// It gives the very bits of the CPU.
struct Draw {
  philox::Request request;
  float* values;
};

struct GatedRows {
  bool is_swiglu;
  Matrix gate;
  Matrix values;
  const float* scales;  // One for each row, or null.
};

struct Gate {
  GatedRows in;
  Matrix y;
};

struct GateBackward {
  GatedRows in;
  Matrix dy;
  Matrix dgate;
  Matrix dvalues;
};

// A row is a token's heads. The tables are [table_rows, half], and repeat down the rows.
struct Rope {
  Matrix x;
  const float* cos;
  const float* sin;
  int64_t table_rows;
  int64_t half;
  float direction;
  Matrix y;
};

struct SoftmaxStatistics {
  Matrix logits;
  const int64_t* targets;
  float* statistics;
};

struct SoftmaxStatisticsBackward {
  SoftmaxStatistics in;
  const float* grads;
  Matrix dlogits;  // It may be the logits.
};

// Each matrix is one row. What depends on the gradients' norm is read on the device.
struct AdamW {
  kernels::AdamWFactors factors;
  const double* gradient_scale;
  const bool* skip;
  Matrix gradient;
  Matrix weight;
  Matrix mean;
  Matrix mean_square;
};

using Kernel = std::variant<AdamW, Draw, Gate, GateBackward, Rope, SoftmaxStatistics,
                            SoftmaxStatisticsBackward>;

}  // namespace tessera::gpu
