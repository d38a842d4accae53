// Resolves the degrees of `parallelism`, under our names or Composer's, into a layout.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/layout.h"

namespace tessera {

struct LayoutSettings {
  static absl::StatusOr<LayoutSettings> From(const config::Parallelism& parallelism);

  // Its errors name the fields that the config has used.
  absl::StatusOr<Layout> Create(int world_size, int hosts) const;

  LayoutOptions options;
  std::vector<std::pair<std::string, std::string>> spellings;
};

}  // namespace tessera
