// TESSERA_SOAK=1 turns on the long versions of the randomized, repeated and training tests.
#pragma once

#include <cstdlib>
#include <string_view>

namespace tessera {

inline bool Soaks() {
  const char* const value = std::getenv("TESSERA_SOAK");
  return value != nullptr && std::string_view(value) == "1";
}

#define TESSERA_SKIP_UNLESS_SOAKING() \
  if (!Soaks()) GTEST_SKIP() << "It takes minutes. Set TESSERA_SOAK=1."

}  // namespace tessera
