// Randomness as a function of a key and an element's index in the whole tensor. A rank computes
// only its part, and gets the bits that one rank alone would get there. There is no state to save.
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
  std::string name;  // Of the parameter, or of the place in the model.
  uint64_t step = 0;
  // Optional: the same step as an int64 scalar on the GPU. A captured graph reads it from there.
  at::Tensor step_on_device;
};

// Flat float32 values for those of the box's elements, taken in row-major order, that are numbered
// `elements`: uniform in [0, 1), or standard normal.
at::Tensor RandomUniform(const RandomKey& key, const Box& box, Range elements,
                         at::Device device = at::kCPU);
at::Tensor RandomNormal(const RandomKey& key, const Box& box, Range elements,
                        at::Device device = at::kCPU);

// Zeroes each element of `x`, which is `box` of the whole tensor, with this probability, and scales
// the rest to keep the mean. It is differentiable.
at::Tensor Dropout(const at::Tensor& x, double probability, const RandomKey& key, const Box& box);

}  // namespace tessera
