// A 64-bit hash that is the same in every process and release, for names and keys that are stored.
// It is FNV-1a, which is slow on long texts and no defence against forgery.
#pragma once

#include <cstdint>
#include <string_view>

namespace tessera {

inline constexpr uint64_t kEmptyHash = 0xcbf29ce484222325;

// Returns the hash of the text that gave `hash`, followed by `bytes`.
inline uint64_t ExtendHash(uint64_t hash, std::string_view bytes) {
  constexpr uint64_t kPrime = 0x100000001b3;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * kPrime;
  return hash;
}

}  // namespace tessera
