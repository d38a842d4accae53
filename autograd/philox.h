// The arithmetic that turns (key, step, index) into a random number.
//
// It uses only operations that IEEE 754 rounds exactly, and no maths library, so any processor
// gives the same bits, provided that the compiler does not fuse multiplies with adds.
#pragma once

// The engine's device code needs this first.
#include <c10/util/Exception.h>

#include <ATen/core/PhiloxRNGEngine.h>
#include <c10/macros/Macros.h>
#include <c10/util/bit_cast.h>

#include <cmath>
#include <cstdint>
#include <numbers>

namespace tessera::philox {

// Each counter gives this many numbers.
inline constexpr int kLanes = 4;

enum class Distribution : uint8_t { kUniform, kNormal };

// The natural logarithm of a positive, normal number, to about 1e-10.
C10_HOST_DEVICE inline double Log(double x) {
  // x = m * 2^exponent with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh(s).
  const auto bits = c10::bit_cast<int64_t>(x);
  const int64_t exponent = (bits - 0x3fe6a09e667f3bcd) >> 52;
  const auto m = c10::bit_cast<double>(bits - exponent * (int64_t{1} << 52));
  const double s = (m - 1) / (m + 1);
  double series = 0;
  for (int n = 11; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return 2 * s * series + static_cast<double>(exponent) * std::numbers::ln2;
}

// Box and Muller's pair of standard normals from 64 random bits.
C10_HOST_DEVICE inline void NormalPair(uint32_t radius_bits, uint32_t angle_bits, float* pair) {
  const double radius = std::sqrt(-2 * Log((radius_bits + 0.5) * 0x1p-32));
  // The low 29 bits give an angle in the first eighth of the circle; the others reflect it.
  const double angle = ((angle_bits & 0x1fffffffU) + 0.5) * (0x1p-29 * 0.7853981633974483);
  double series = 1;
  for (int n = 11; n > 1; n -= 2) series = 1 - series * (angle * angle) * (1.0 / (n * (n - 1)));
  const double sine = angle * series;
  const double cosine = std::sqrt(1 - sine * sine);
  const uint32_t swap = angle_bits >> 31;
  pair[swap] = static_cast<float>(radius * cosine * (1 - 2.0 * ((angle_bits >> 30) & 1)));
  pair[1 - swap] = static_cast<float>(radius * sine * (1 - 2.0 * ((angle_bits >> 29) & 1)));
}

// Writes the numbers of indices kLanes * counter onwards. Uniform ones lie in [0, 1).
C10_HOST_DEVICE inline void Draw(uint64_t key, uint64_t step, uint64_t counter,
                                 Distribution distribution, float* lanes) {
  at::Philox4_32 engine(key, step, counter);
  for (int lane = 0; lane < kLanes; lane += 2) {
    const uint32_t first = engine();
    const uint32_t second = engine();
    if (distribution == Distribution::kNormal) {
      NormalPair(first, second, lanes + lane);
    } else {
      lanes[lane] = static_cast<float>(first >> 8) * 0x1p-24F;
      lanes[lane + 1] = static_cast<float>(second >> 8) * 0x1p-24F;
    }
  }
}

// Some elements of a box, as a GPU kernel takes them.
struct Request {
  static constexpr int kMostDims = 8;

  uint64_t key;
  uint64_t step;
  Distribution distribution;
  int64_t first;  // In the box's row-major order.
  int64_t count;
  int dims;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot index a std::array.
  int64_t sizes[kMostDims];
  int64_t begins[kMostDims];
  int64_t whole_sizes[kMostDims];

  // The work of one GPU thread.
  C10_HOST_DEVICE float ValueAt(int64_t i) const {
    int64_t rest = first + i;
    int64_t index = 0;
    int64_t stride = 1;
    for (int dim = dims - 1; dim >= 0; --dim) {
      index += (begins[dim] + rest % sizes[dim]) * stride;
      rest /= sizes[dim];
      stride *= whole_sizes[dim];
    }
    float lanes[kLanes];
    Draw(key, step, index / kLanes, distribution, lanes);
    return lanes[index % kLanes];
  }
  // NOLINTEND(modernize-avoid-c-arrays)
};

}  // namespace tessera::philox
