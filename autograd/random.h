// Stateless randomness: each value is a function of a key and the element's index in the unsharded
// tensor. A rank computes only its shard, and gets the same bits as a single-rank run would. There
// is no generator state to save.
//
//   const RandomKey key{.seed = 1, .name = "layers.0.mlp", .step = step};
//   x = Dropout(x, 0.1, key, sharding.LocalBox());
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "parallel/range.h"
#include "parallel/sharding.h"

namespace tessera {

struct RandomKey {
  uint64_t seed = 0;
  std::string name;  // The name of the parameter, or of the dropout site in the model.
  uint64_t step = 0;
  // Optional: `step` as an int64 scalar on the GPU, from which a captured CUDA graph reads it.
  at::Tensor step_on_device;
};

// Return a flat float32 tensor for the range `elements` of the box, counted in row-major order. The
// values are uniform in [0, 1), or standard normal.
at::Tensor RandomUniform(const RandomKey& key, const Box& box, Range elements,
                         at::Device device = at::kCPU);
at::Tensor RandomNormal(const RandomKey& key, const Box& box, Range elements,
                        at::Device device = at::kCPU);

// One number, uniform in [0, 1), for a choice that the host makes.
inline double RandomNumber(const RandomKey& key) {
  return RandomUniform(key, {{1}, {{0, 1}}}, {0, 1}).item<double>();
}

// Differentiable dropout of `x`, which is the shard `box` of the unsharded tensor. It zeroes each
// element with this probability, and scales the rest to keep the mean.
at::Tensor Dropout(const at::Tensor& x, double probability, const RandomKey& key, const Box& box);

}  // namespace tessera
