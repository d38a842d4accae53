// The angles of rotary position embedding (RoPE).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace tessera {

class RotaryEmbedding {
 public:
  // [length, head_dim / 2] each. They are never narrower than float32: bfloat16 cannot tell
  // position 256 from 257.
  struct Tables {
    at::Tensor cos;
    at::Tensor sin;
  };

  RotaryEmbedding(int64_t head_dim, double theta) : head_dim_(head_dim), theta_(theta) {}

  // The tables for the positions below `length`, for activations with these options. It keeps the
  // last.
  const Tables& For(int64_t length, const at::TensorOptions& options);

 private:
  int64_t head_dim_;
  double theta_;
  Tables tables_;
};

}  // namespace tessera
