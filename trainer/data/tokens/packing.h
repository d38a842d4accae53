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
#include "trainer/data/cached_index.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

// What becomes of an example that is too long for a row. One that is split counts as several, each
// of which begins with the last token of the one before.
enum class LongExamples : uint8_t { kRefuse, kTruncate, kSplit };

class Packing {
 public:
  // Reads the start offset of every example, but no tokens, unless the index is in the cache.
  static absl::StatusOr<Packing> Create(const TokenFile& file, int64_t length,
                                        LongExamples long_examples);

  int64_t rows() const { return index_.values()[kRows]; }
  int64_t too_long() const { return index_.values()[kTooLong]; }
  int64_t used_places() const { return index_.values()[kUsedPlaces]; }  // Not padding, in all rows.

  // Returns the token range of each example in `row`, leaving out those too short to have a target.
  absl::StatusOr<std::vector<Range>> Row(int64_t row) const;

 private:
  // The index begins with these fields. The marks follow: for every 64th row, and then for the end
  // of the file, the first example's number and the first token's offset. Row recomputes the rest.
  enum Field : uint8_t { kRows, kTooLong, kUsedPlaces, kLongest, kMarks };
  static constexpr int64_t kRowsPerMark = 64;

  absl::StatusOr<std::vector<int64_t>> BuildIndex(const TokenFile& file) const;
  // The places that the next piece takes, of an example that has `places` left.
  int64_t Stride(int64_t places) const;

  TokenFile::Examples examples_;
  int64_t length_ = 0;
  int64_t together_ = 1;  // How many consecutive examples stay together.
  bool splits_ = false;
  CachedIndex index_;
};

}  // namespace tessera
