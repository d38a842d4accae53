#include "trainer/data/shuffle.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tessera {
namespace {

// SplitMix64's step. The order of samples is part of a run's result, so this must never change.
uint64_t Mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// A Feistel network: a permutation of the numbers of 2 * half_bits bits.
uint64_t Permute(uint64_t x, int half_bits, uint64_t key) {
  constexpr int kRounds = 8;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t high = x >> half_bits;
  uint64_t low = x & mask;
  for (int round = 0; round < kRounds; ++round) {
    key = Mix(key);
    high = std::exchange(low, high ^ (Mix(key ^ low) & mask));
  }
  return (high << half_bits) | low;
}

}  // namespace

int64_t ShuffledSample(int64_t position, int64_t size, uint64_t seed) {
  // Narrower halves would favour some orders of a tiny data set.
  constexpr int kMinHalfBits = 4;
  const auto count = static_cast<uint64_t>(size);
  const int half_bits = std::max(kMinHalfBits, (std::bit_width(count - 1) + 1) / 2);
  const uint64_t key = Mix(Mix(seed) ^ static_cast<uint64_t>(position / size));
  // Cycle walking: reapplying the permutation until the value is in range permutes that range.
  uint64_t sample = Permute(position % size, half_bits, key);
  while (sample >= count) sample = Permute(sample, half_bits, key);
  return static_cast<int64_t>(sample);
}

}  // namespace tessera
