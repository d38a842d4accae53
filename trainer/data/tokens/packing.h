// Sequence packing: puts a file's examples into rows of a fixed length, in order. A row takes
// examples until the next does not fit.
//
// An example of n tokens takes n - 1 positions, because its last token is only a target. In a file
// of pairs, both examples of a pair go into one row.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/range.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

class Packing {
 public:
  // Reads the start offset of every example, but no tokens. An example that is too long for a row
  // of `length` loses its end with `truncate`, and is an error without.
  static absl::StatusOr<Packing> Create(const TokenFile& file, int64_t length, bool truncate);

  int64_t rows() const { return rows_; }
  int64_t truncated() const { return truncated_; }
  int64_t used_places() const { return used_places_; }  // Those of all rows that are not padding.

  // Returns the token range of each example in `row`, leaving out those too short to have a target.
  absl::StatusOr<std::vector<Range>> Row(int64_t row) const;

 private:
  // To save memory, only the first example of every 64th row is stored. Row recomputes the rest.
  static constexpr int64_t kRowsPerIndexEntry = 64;

  TokenFile::Examples examples_;
  int64_t length_ = 0;
  int64_t together_ = 1;  // How many consecutive examples stay together.
  int64_t rows_ = 0;
  int64_t used_places_ = 0;
  int64_t truncated_ = 0;
  std::vector<int64_t> marks_;  // Those examples' indices, then the number of examples.
};

}  // namespace tessera
