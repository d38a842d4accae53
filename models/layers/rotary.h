// The angles of rotary position embedding (RoPE).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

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
    // YaRN: the same with `beta_slow` and `beta_fast`, but interpolates by the frequency's index.
    kYarn,
    // LongRoPE: divides each frequency by its own entry of `long_factors` in a document longer than
    // `original_length`, and otherwise of `short_factors`.
    kLongRope,
  };

  bool operator==(const RopeScaling&) const = default;

  // What the cosines and sines are multiplied by: `attention_factor`, or the method's own value.
  double Magnitude() const;

  Kind kind = Kind::kNone;
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_length = 8192;
  double beta_slow = 1;
  double beta_fast = 32;
  bool round_range = true;  // Whether YaRN interpolates between whole indices.
  std::optional<double> attention_factor;
  std::vector<double> short_factors;
  std::vector<double> long_factors;

  // Names each field, so that the trainer can read it from a config.
  void ForEachField(const auto& visit) {
    visit("kind", kind);
    visit("factor", factor);
    visit("low_freq_factor", low_freq_factor);
    visit("high_freq_factor", high_freq_factor);
    visit("original_length", original_length);
    visit("beta_slow", beta_slow);
    visit("beta_fast", beta_fast);
    visit("round_range", round_range);
    visit("attention_factor", attention_factor);
    visit("short_factors", short_factors);
    visit("long_factors", long_factors);
  }
};

class RotaryEmbedding {
 public:
  // [length, rope_dim / 2] each. They are never narrower than float32: bfloat16 cannot tell
  // position 256 from 257.
  struct Tables {
    at::Tensor cos;
    at::Tensor sin;

    // Returns the tables' rows for `positions` [batch, sequence].
    Tables At(const at::Tensor& positions) const;
  };

  // `rope_dim` is the number of a head's features that are rotated. It is even, and may be 0.
  RotaryEmbedding(int64_t rope_dim, double theta, RopeScaling scaling = {});

  // Returns the tables for the positions below `length`, for activations with these options. The
  // latest tables are cached, and a call with other arguments overwrites them.
  const Tables& For(int64_t length, const at::TensorOptions& options);

  // Returns the tables for packed documents, whose `positions` [batch, sequence] count from 0 in
  // each. Every document gets the angles that it would get alone.
  Tables ForPacked(const at::Tensor& positions, const at::TensorOptions& options);

  // Returns the tables of one row, for the last position of a sequence of `length`.
  Tables ForLast(int64_t length, const at::TensorOptions& options) const;

  // The greatest length at which the first `length` positions keep their angles.
  int64_t SameUpTo(int64_t length) const;

 private:
  Tables Compute(int64_t begin, int64_t end, bool is_long, const at::TensorOptions& options) const;
  bool IsLong(int64_t length) const;
  const Tables& Cached(int64_t length, bool is_long, const at::TensorOptions& options,
                       Tables& cache) const;

  RopeScaling scaling_;
  at::Tensor frequencies_;
  Tables tables_;
  Tables short_tables_;  // For LongRoPE's short documents in a long sample.
};

}  // namespace tessera
