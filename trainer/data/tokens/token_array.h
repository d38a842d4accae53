// An array of integers, of any width and byte order, in a file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/range.h"
#include "trainer/data/data_file.h"

namespace tessera {

// The chunk size, in values, for code that scans a whole array.
inline constexpr int64_t kChunkValues = 1 << 16;

struct TokenType {
  std::string ToString() const;  // Such as "uint16".

  // Decodes `bytes`, ignoring an incomplete last value. A uint64 from 2^63 up comes out negative.
  std::vector<int64_t> Decode(std::string_view bytes) const;

  int64_t width = 1;  // In bytes: 1, 2, 4 or 8.
  bool is_signed = false;
  bool is_big_endian = false;
  bool is_bool = false;
};

class TokenArray {
 public:
  TokenArray() = default;
  // `size` values from byte `offset` of the file, which must hold them. They need not be aligned.
  TokenArray(DataFile file, int64_t offset, int64_t size, TokenType type);

  int64_t size() const { return size_; }
  TokenType type() const { return type_; }
  const DataFile& file() const { return file_; }
  int64_t ByteOffsetOf(int64_t index) const { return offset_ + index * type_.width; }

  absl::StatusOr<std::vector<int64_t>> Read(Range indices) const;
  absl::StatusOr<int64_t> At(int64_t index) const;

 private:
  DataFile file_;
  int64_t offset_ = 0;
  int64_t size_ = 0;
  TokenType type_;
};

// Returns the first, middle and last `length` of `size` indices, or one range of all if there are
// few. These samples stand in for a file wherever reading all of it would slow down startup.
std::vector<Range> SpotChecks(int64_t size, int64_t length);

}  // namespace tessera
