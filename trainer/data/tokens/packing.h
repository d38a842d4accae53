// Puts a file's examples into rows, in their order: a row takes examples until the next does not
// fit.
//
// An example of n tokens takes n - 1 places, as its last token is only a target.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/range.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

class Packing {
 public:
  // It reads where every example starts, and no token. With `truncate`, an example that is too long
  // for a row loses its end.
  static absl::StatusOr<Packing> Create(const TokenFile& file, int64_t length, bool truncate);

  int64_t rows() const { return rows_; }
  int64_t truncated() const { return truncated_; }

  // The tokens of each example of a row, but for examples too short to have a target.
  absl::StatusOr<std::vector<Range>> Row(int64_t row) const;

 private:
  // Only the first example of every so many rows is kept.
  static constexpr int64_t kRowsAMark = 64;

  TokenFile::Examples examples_;
  int64_t length_ = 0;
  int64_t rows_ = 0;
  int64_t truncated_ = 0;
  std::vector<int64_t> marks_;  // And then the number of examples.
};

}  // namespace tessera
