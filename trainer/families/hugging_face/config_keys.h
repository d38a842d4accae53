// The keys of a config.json, being either read or written. One function then serves a family's
// import and its export:
//
//   keys.Map("hidden_size", options.dim);  // Reads the key into `dim`, or writes `dim` to the key.
//
// As in transformers, a key that is absent has the family's default. Only the first error is kept.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"

namespace tessera {

class ConfigKeys {
 public:
  enum class Mode : uint8_t { kRead, kWrite };

  // The three references must outlive it. Errors begin with `prefix`.
  ConfigKeys(Mode mode, Json& json, const Json& defaults, std::string prefix, absl::Status& error);

  bool reads() const { return mode_ == Mode::kRead; }

  // T is a bool, a double, an int64_t, or a std::vector of one of the last two. In reading, a null
  // is an error for a whole number, false for a bool, and otherwise leaves `value` as it is.
  template <typename T>
  void Map(const char* key, T& value) const {
    if (!reads()) return Set(key, value);
    if constexpr (std::is_same_v<T, int64_t>) {
      value = Require<T>(key);
    } else {
      value = Find<T>(key).value_or(std::is_same_v<T, bool> ? T() : value);
    }
  }
  template <typename T>
  void Map(const char* key, std::optional<T>& value) const {
    if (!reads()) return Set(key, value ? Json(*value) : Json());
    value = Find<T>(key);
  }
  // For an option in which 0 means what null does in the file.
  template <typename T>
  void MapNullAsZero(const char* key, T& value) const {
    if (!reads()) return Set(key, value != 0 ? Json(value) : Json());
    value = Find<T>(key).value_or(0);
  }
  // Like Map, for a key that transformers also accepts as `alias`.
  void MapAliased(const char* key, const char* alias, int64_t& value) const;

  // In reading, refuses any value but `only`, the one that Tessera implements, and null. In
  // writing, removes any other value.
  void Expect(const char* key, const Json& only) const;
  // In writing, rules the family out unless transformers' own `condition` holds.
  void Need(bool condition, std::string_view what) const;

  // These are for what Map cannot express.

  const Json& operator[](const char* key) const;
  bool has(const char* key) const { return json_.contains(key); }
  bool has_default(const char* key) const { return defaults_.contains(key); }
  void Set(const char* key, Json value) const;  // It does nothing in reading.
  void Refuse(const char* key, std::string_view why) const;
  // Reads the object under `key`, which has no defaults.
  ConfigKeys Inside(const char* key) const;

  template <typename T>
  std::optional<T> Find(const char* key) const {
    const Json& value = (*this)[key];
    if (value.is_null()) return std::nullopt;
    if (Is<T>(value)) return value.get<T>();
    Refuse(key, Expected<T>());
    return std::nullopt;
  }
  template <typename T>
  T Require(const char* key) const {
    if ((*this)[key].is_null()) RefuseAbsent(key);
    return Find<T>(key).value_or(T());
  }

 private:
  template <typename T>
  static bool Is(const Json& value) {
    if constexpr (std::is_same_v<T, bool>) {
      return value.is_boolean();
    } else if constexpr (std::is_same_v<T, double>) {
      return value.is_number();
    } else if constexpr (std::is_same_v<T, int64_t>) {
      const double number = value.is_number() ? value.get<double>() : 0.5;
      return number == std::trunc(number) && std::abs(number) < 0x1p53;
    } else {
      return value.is_array() && std::ranges::all_of(value, Is<typename T::value_type>);
    }
  }
  template <typename T>
  static const char* Expected() {
    if (std::is_same_v<T, bool>) return "must be true or false";
    if (std::is_same_v<T, double>) return "must be a number";
    return std::is_same_v<T, int64_t> ? "must be a whole number below 2^53"
                                      : "must be a list of numbers";
  }
  void RefuseAbsent(const char* key) const;

  Mode mode_;
  Json& json_;
  const Json& defaults_;
  std::string prefix_;
  absl::Status& error_;
};

}  // namespace tessera
