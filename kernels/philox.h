// The arithmetic that turns (key, step, index) into a random number.
//
// It uses only operations that IEEE 754 rounds exactly, and no maths library, so any processor
// gives the same bits, provided that the compiler does not fuse multiplies with adds.
#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/bit_cast.h>

#include <cmath>
#include <cstdint>
#include <numbers>

namespace tessera::philox {

// The number of random values that each counter yields.
inline constexpr int kLanes = 4;

enum class Distribution : uint8_t { kUniform, kNormal };

// The natural logarithm of a positive, normal number, to about 1e-10.
C10_HOST_DEVICE C10_ALWAYS_INLINE double Log(double x) {
  // x = m * 2^exponent with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh(s).
  const auto bits = c10::bit_cast<int64_t>(x);
  const auto exponent = static_cast<int32_t>((bits - 0x3fe6a09e667f3bcd) >> 52);
  const auto m = c10::bit_cast<double>(bits - exponent * (int64_t{1} << 52));
  const double s = (m - 1) / (m + 1);
  double series = 0;
  for (int n = 11; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return 2 * s * series + static_cast<double>(exponent) * std::numbers::ln2;
}

// Writes a pair of standard normals, made from 64 random bits by the Box-Muller transform.
C10_HOST_DEVICE C10_ALWAYS_INLINE void NormalPair(uint32_t radius_bits, uint32_t angle_bits,
                                                  float* pair) {
  const double radius = std::sqrt(-2 * Log((radius_bits + 0.5) * 0x1p-32));
  // The low 29 bits give an angle in the first eighth of the circle; the others reflect it.
  const double angle = ((angle_bits & 0x1fffffffU) + 0.5) * (0x1p-29 * 0.7853981633974483);
  double series = 1;
  for (int n = 11; n > 1; n -= 2) series = 1 - series * (angle * angle) * (1.0 / (n * (n - 1)));
  const double sine = angle * series;
  const double cosine = std::sqrt(1 - sine * sine);
  const bool swap = (angle_bits >> 31) != 0;
  const auto first = static_cast<float>(radius * cosine * (1 - 2.0 * ((angle_bits >> 30) & 1)));
  const auto second = static_cast<float>(radius * sine * (1 - 2.0 * ((angle_bits >> 29) & 1)));
  pair[0] = swap ? second : first;
  pair[1] = swap ? first : second;
}

// Writes the kLanes words of Philox-4x32-10 that at::Philox4_32(key, step, counter) returns. That
// class is not used because it has state, which keeps a loop over counters from being vectorised.
C10_HOST_DEVICE C10_ALWAYS_INLINE void Bits(uint64_t key, uint64_t step, uint64_t counter,
                                            uint32_t* words) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  uint32_t a = low(counter);
  uint32_t b = low(counter >> 32);
  uint32_t c = low(step);
  uint32_t d = low(step >> 32);

  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * a;
    const uint64_t second = uint64_t{0xCD9E8D57} * c;
    a = low(second >> 32) ^ b ^ (low(key) + round * 0x9E3779B9U);
    b = low(second);
    c = low(first >> 32) ^ d ^ (low(key >> 32) + round * 0xBB67AE85U);
    d = low(first);
  }
  words[0] = a;
  words[1] = b;
  words[2] = c;
  words[3] = d;
}

// Writes the random values of `kCounters` consecutive counters, starting at index kLanes * counter.
// Uniform values lie in [0, 1).
template <int kCounters>
C10_HOST_DEVICE C10_ALWAYS_INLINE void Draw(uint64_t key, uint64_t step, uint64_t counter,
                                            Distribution distribution, float* values) {
  constexpr int64_t kCount = int64_t{kCounters} * kLanes;
  uint32_t words[kCount];  // NOLINT(modernize-avoid-c-arrays): for device code.
  for (int64_t i = 0; i < kCounters; ++i) Bits(key, step, counter + i, words + kLanes * i);
  if (distribution == Distribution::kNormal) {
    for (int64_t i = 0; i < kCount; i += 2) NormalPair(words[i], words[i + 1], values + i);
  } else {
    for (int64_t i = 0; i < kCount; ++i) values[i] = static_cast<float>(words[i] >> 8) * 0x1p-24F;
  }
}

// Asks a GPU kernel for the random values of `count` consecutive elements of a Box, which is a
// rectangular part of a whole tensor. A value depends on its element's index in the whole tensor.
struct Request {
  static constexpr int kMaxDims = 8;

  uint64_t key;
  uint64_t step;
  Distribution distribution;
  int64_t first;  // The first element, in the box's row-major order.
  int64_t count;
  int dims;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot index a std::array.
  int64_t sizes[kMaxDims];
  int64_t begins[kMaxDims];
  int64_t whole_sizes[kMaxDims];

  // Returns the value of requested element `i`, which is the work of one GPU thread. The second
  // form is for a step that the thread has read from device memory.
  C10_HOST_DEVICE float ValueAt(int64_t i) const { return ValueAt(i, step); }
  C10_HOST_DEVICE float ValueAt(int64_t i, uint64_t at_step) const {
    int64_t rest = first + i;
    int64_t index = 0;
    int64_t stride = 1;
    for (int dim = dims - 1; dim >= 0; --dim) {
      index += (begins[dim] + rest % sizes[dim]) * stride;
      rest /= sizes[dim];
      stride *= whole_sizes[dim];
    }
    float lanes[kLanes];
    Draw<1>(key, at_step, index / kLanes, distribution, lanes);
    return lanes[index % kLanes];
  }
  // NOLINTEND(modernize-avoid-c-arrays)
};

}  // namespace tessera::philox
