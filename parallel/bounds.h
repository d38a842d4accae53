// Checks the numeric fields of a config, and helps to write errors that offer valid values.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/status.h"

namespace tessera {

struct BoundedField {
  std::string_view name;
  int64_t value;
  int64_t least;
  int64_t most;
};

struct RealField {
  std::string_view name;
  double value;
};

// Each check returns an error that names the first field that fails. CheckBounds includes both
// bounds, and the checks of real numbers also refuse NaN and infinity.
inline absl::Status CheckBounds(std::initializer_list<BoundedField> fields) {
  for (const auto& [name, value, least, most] : fields) {
    if (value < least || value > most) {
      return BadInput(name, " is ", value, ", but must be from ", least, " to ", most, ".");
    }
  }
  return absl::OkStatus();
}

inline absl::Status CheckEach(std::initializer_list<RealField> fields, std::string_view wanted,
                              bool (*holds)(double)) {
  for (const auto& [name, value] : fields) {
    if (!std::isfinite(value) || !holds(value)) {
      return BadInput(name, " is ", value, ", but must be ", wanted, ".");
    }
  }
  return absl::OkStatus();
}

inline absl::Status CheckNotNegative(std::initializer_list<RealField> fields) {
  return CheckEach(fields, "a number of 0 or more", [](double x) { return x >= 0; });
}

inline absl::Status CheckAboveZero(std::initializer_list<RealField> fields) {
  return CheckEach(fields, "a number above 0", [](double x) { return x > 0; });
}

inline absl::Status CheckFractions(std::initializer_list<RealField> fields) {
  return CheckEach(fields, "at least 0 and below 1", [](double x) { return x >= 0 && x < 1; });
}

// Returns the divisors of `n`, which are the parallel degrees that split a size of `n` evenly.
std::set<int64_t> Divisors(int64_t n);

// These format a list of choices for an error, such as "1, 2, 3 or 6".
std::string ListDivisors(int64_t n);
std::string JoinWithOr(const std::vector<std::string>& items);

}  // namespace tessera
