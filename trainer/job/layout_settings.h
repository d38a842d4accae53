// Resolves the degrees in `parallelism`, under Tessera's names or Composer's, into a Layout.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "configs/config.pb.h"
#include "parallel/layout.h"
#include "parallel/status.h"

namespace tessera {

// A setting that several fields of a config can specify. It is an error if they disagree.
template <typename T>
struct Agreed {
  // Records one field's value. `field` is a path such as "data.name", and `shown` is the value as
  // the config spells it.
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

struct LayoutSettings {
  static absl::StatusOr<LayoutSettings> From(const config::Parallelism& parallelism);

  // Errors name the fields as the user's config spells them, with Tessera's names or Composer's.
  absl::StatusOr<Layout> Create(int world_size, int hosts) const;

  LayoutOptions options;
  std::vector<std::pair<std::string, std::string>> spellings;
};

}  // namespace tessera
