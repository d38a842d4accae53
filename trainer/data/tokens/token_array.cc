#include "trainer/data/tokens/token_array.h"

#include <cstring>
#include <type_traits>
#include <utility>

#include "parallel/status.h"

namespace tessera {
namespace {

template <typename Unsigned>
std::vector<int64_t> DecodeAs(std::string_view bytes, TokenType type) {
  std::vector<int64_t> values(bytes.size() / sizeof(Unsigned));
  for (size_t i = 0; i < values.size(); ++i) {
    Unsigned value = 0;
    std::memcpy(&value, bytes.data() + i * sizeof value, sizeof value);
    if (type.is_big_endian) value = __builtin_bswap64(value) >> (64 - 8 * sizeof value);
    values[i] = type.is_signed ? static_cast<std::make_signed_t<Unsigned>>(value)
                               : static_cast<int64_t>(value);
  }
  return values;
}

}  // namespace

std::string TokenType::ToString() const {
  return absl::StrCat(is_signed ? "int" : "uint", 8 * width);
}

std::vector<int64_t> TokenType::Decode(std::string_view bytes) const {
  switch (width) {
    case 1:
      return DecodeAs<uint8_t>(bytes, *this);
    case 2:
      return DecodeAs<uint16_t>(bytes, *this);
    case 4:
      return DecodeAs<uint32_t>(bytes, *this);
    default:
      return DecodeAs<uint64_t>(bytes, *this);
  }
}

TokenArray::TokenArray(DataFile file, int64_t offset, int64_t size, TokenType type)
    : file_(std::move(file)), offset_(offset), size_(size), type_(type) {}

absl::StatusOr<std::vector<int64_t>> TokenArray::Read(Range indices) const {
  TESSERA_ASSIGN_OR_RETURN(const std::string bytes,
                           file_.Read({ByteOffsetOf(indices.begin), ByteOffsetOf(indices.end)}));
  return type_.Decode(bytes);
}

absl::StatusOr<int64_t> TokenArray::At(int64_t index) const {
  TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> values, Read({index, index + 1}));
  return values[0];
}

std::vector<Range> SpotChecks(int64_t size, int64_t length) {
  if (size <= 3 * length) return {{0, size}};
  const int64_t middle = (size - length) / 2;
  return {{0, length}, {middle, middle + length}, {size - length, size}};
}

}  // namespace tessera
