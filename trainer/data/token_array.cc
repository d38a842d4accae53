#include "trainer/data/token_array.h"

#include <sys/mman.h>

#include <cstring>
#include <type_traits>
#include <utility>

#include "parallel/status.h"
#include "trainer/base/files.h"
#include "trainer/base/large_file.h"

namespace tessera {
namespace {

template <typename Unsigned>
int64_t Decode(const char* bytes, TokenType type) {
  Unsigned value = 0;
  std::memcpy(&value, bytes, sizeof value);
  if (type.is_big_endian) value = __builtin_bswap64(value) >> (64 - 8 * sizeof value);
  return type.is_signed ? static_cast<std::make_signed_t<Unsigned>>(value)
                        : static_cast<int64_t>(value);
}

}  // namespace

absl::StatusOr<MappedFile> MappedFile::Open(const std::string& name) {
  TESSERA_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(name));
  const auto size = static_cast<size_t>(file.size());
  if (size == 0) return MappedFile{name};
  void* const bytes = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.fd(), 0);
  if (bytes == MAP_FAILED) return BadInput(DescribeFileError("map", name));
  return MappedFile{name,
                    {static_cast<const char*>(bytes), size},
                    std::shared_ptr<void>(bytes, [size](void* start) { munmap(start, size); })};
}

std::string TokenType::ToString() const {
  return absl::StrCat(is_signed ? "int" : "uint", 8 * width);
}

TokenArray::TokenArray(MappedFile file, int64_t offset, int64_t size, TokenType type)
    : file_(std::move(file)), offset_(offset), size_(size), type_(type) {}

int64_t TokenArray::operator[](int64_t index) const {
  const char* const bytes = &file_.bytes[ByteOffsetOf(index)];
  switch (type_.width) {
    case 1:
      return Decode<uint8_t>(bytes, type_);
    case 2:
      return Decode<uint16_t>(bytes, type_);
    case 4:
      return Decode<uint32_t>(bytes, type_);
    default:
      return Decode<uint64_t>(bytes, type_);
  }
}

std::vector<Range> SpotChecks(int64_t size, int64_t length) {
  if (size <= 3 * length) return {{0, size}};
  const int64_t middle = (size - length) / 2;
  return {{0, length}, {middle, middle + length}, {size - length, size}};
}

}  // namespace tessera
