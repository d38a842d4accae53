// An index of a data file: integers that take a pass over the file to compute. That of a large file
// is computed once, kept in the cache folder, and from then on mapped into memory, so that opening
// it takes no longer for a larger file.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/data_file.h"

namespace tessera {

class CachedIndex {
 public:
  // `kind` names the index, with its format and all else that it depends on. `build` must return at
  // least one value. If the cache cannot be written, the index is only kept in memory.
  static absl::StatusOr<CachedIndex> Of(
      const DataFile& file, std::string_view kind,
      const std::function<absl::StatusOr<std::vector<int64_t>>()>& build);

  at::IntArrayRef values() const {
    return {values_.data_ptr<int64_t>(), static_cast<size_t>(values_.numel())};
  }

 private:
  at::Tensor values_;
};

}  // namespace tessera
