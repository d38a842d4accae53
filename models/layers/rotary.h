// The angles of rotary position embedding (RoPE).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace tessera {

// Stretches the positions by `factor`, for a context longer than the one first trained on.
struct RopeScaling {
  enum class Kind : uint8_t {
    kNone,
    kLinear,  // Divides every frequency by `factor`.
    // Scales the frequencies that turn fewer than `low_freq_factor` times in `original_length`
    // positions, keeps those that turn more than `high_freq_factor` times, and interpolates in
    // between.
    kLlama3,
  };

  Kind kind = Kind::kNone;
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_length = 8192;

  // Names each field, so that the trainer can read it from a config.
  void ForEachField(const auto& visit) {
    visit("kind", kind);
    visit("factor", factor);
    visit("low_freq_factor", low_freq_factor);
    visit("high_freq_factor", high_freq_factor);
    visit("original_length", original_length);
  }
};

class RotaryEmbedding {
 public:
  // [length, head_dim / 2] each. They are never narrower than float32: bfloat16 cannot tell
  // position 256 from 257.
  struct Tables {
    at::Tensor cos;
    at::Tensor sin;

    // Returns the tables' rows for `positions` [batch, sequence].
    Tables At(const at::Tensor& positions) const;
  };

  RotaryEmbedding(int64_t head_dim, double theta, const RopeScaling& scaling = {});

  // Returns the tables for the positions below `length`, for activations with these options. The
  // latest tables are cached, and a call with other arguments overwrites them.
  const Tables& For(int64_t length, const at::TensorOptions& options);

 private:
  at::Tensor frequencies_;
  Tables tables_;
};

}  // namespace tessera
