// A setting that several fields of a config may give.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "parallel/status.h"

namespace tessera {

template <typename T>
struct Agreed {
  // `field` is such as "data.name", and `shown` is its value as the config has it.
  absl::Status Add(T next, std::string_view field, std::string_view shown) {
    if (value && *value != next) {
      return BadInput(field, " is ", shown, ", but ", said,
                      ". Make them agree, or leave one of them out.");
    }
    if (!value) *this = {next, std::string(field), absl::StrCat(field, " is ", shown)};
    return absl::OkStatus();
  }

  std::optional<T> value;
  std::string source;
  std::string said;
};

}  // namespace tessera
