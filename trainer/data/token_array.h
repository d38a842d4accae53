// Integers of any width and byte order in memory, and the mapping of a file into it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/range.h"

namespace tessera {

struct MappedFile {
  static absl::StatusOr<MappedFile> Open(const std::string& name);

  std::string name;
  std::string_view bytes;
  std::shared_ptr<const void> mapping;  // Keeps `bytes` valid.
};

struct TokenType {
  std::string ToString() const;  // Such as "uint16".

  int64_t width = 1;  // In bytes: 1, 2, 4 or 8.
  bool is_signed = false;
  bool is_big_endian = false;
  bool is_bool = false;
};

class TokenArray {
 public:
  TokenArray() = default;
  // `size` values from byte `offset` of the file, which must hold them. They need not be aligned.
  TokenArray(MappedFile file, int64_t offset, int64_t size, TokenType type);

  int64_t size() const { return size_; }
  TokenType type() const { return type_; }
  const std::string& name() const { return file_.name; }
  int64_t ByteOffsetOf(int64_t index) const { return offset_ + index * type_.width; }

  // A uint64 from 2^63 up comes out negative.
  int64_t operator[](int64_t index) const;

 private:
  MappedFile file_;
  int64_t offset_ = 0;
  int64_t size_ = 0;
  TokenType type_;
};

// The first, middle and last `length` of `size` indices, or all if there are few. They stand for a
// file wherever reading all of it would make the start slow.
std::vector<Range> SpotChecks(int64_t size, int64_t length);

}  // namespace tessera
