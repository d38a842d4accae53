// Seeded choices that are the same with any standard library.
#pragma once

#include <random>
#include <string>
#include <vector>

namespace tessera {

class Rng {
 public:
  explicit Rng(int seed) : random_(seed) {}

  bool OneIn(unsigned count) { return random_() % count == 0; }
  template <typename T>
  T OneOf(const std::vector<T>& choices) {
    return choices[random_() % choices.size()];
  }
  // Returns one of the choices with a space appended, for building config text.
  std::string Any(const std::vector<std::string>& choices) { return OneOf(choices) + " "; }

 private:
  std::mt19937 random_;
};

}  // namespace tessera
