#include "trainer/data/megatron.h"

#include <optional>
#include <string_view>

#include "parallel/status.h"

namespace tessera {
namespace {

constexpr std::string_view kMagic("MMIDIDX\0\0", 9);
constexpr int64_t kVersionAt = 9;
constexpr int64_t kTypeAt = 17;
constexpr int64_t kCountsAt = 18;
constexpr int64_t kHeaderBytes = 34;
constexpr TokenType kInt32{.width = 4, .is_signed = true};
constexpr TokenType kInt64{.width = 8, .is_signed = true};

std::optional<TokenType> TypeOf(int code) {
  if (code == 1) return TokenType{.width = 1};
  if (code == 8) return TokenType{.width = 2};
  if (code >= 2 && code <= 5) return TokenType{.width = 1 << (code - 2), .is_signed = true};
  return std::nullopt;
}

}  // namespace

bool IsMegatronIndex(const MappedFile& file) { return file.bytes.starts_with(kMagic); }

absl::StatusOr<TokenFile> ParseMegatron(const MappedFile& tokens, const MappedFile& index) {
  const int64_t index_bytes = std::ssize(index.bytes);
  if (!IsMegatronIndex(index)) {
    return BadInput(index.name, " is beside ", tokens.name, ", but is no Megatron index.");
  }
  if (index_bytes < kHeaderBytes) return BadInput(index.name, " is cut short within its header.");
  if (const int64_t version = TokenArray(index, kVersionAt, 1, kInt64)[0]; version != 1) {
    return BadInput(index.name, " has version ", version, ", and only 1 is known.");
  }
  const int code = static_cast<uint8_t>(index.bytes[kTypeAt]);
  const std::optional<TokenType> type = TypeOf(code);
  if (!type) {
    return BadInput(index.name, " has the dtype code ", code, ", which is not that of an integer.");
  }
  const TokenArray counts(index, kCountsAt, 2, kInt64);
  const int64_t sequences = counts[0];
  const int64_t boundaries = counts[1];
  if (sequences < 0 || sequences > index_bytes || boundaries < 0 || boundaries > index_bytes ||
      kHeaderBytes + 12 * sequences + 8 * boundaries > index_bytes) {
    return BadInput(index.name, " is cut short or damaged: ", index_bytes,
                    " bytes cannot hold its ", sequences, " sequences and ", boundaries,
                    " document boundaries.");
  }
  const TokenArray lengths(index, kHeaderBytes, sequences, kInt32);
  const TokenArray offsets(index, lengths.ByteOffsetOf(sequences), sequences, kInt64);
  const TokenArray firsts(index, offsets.ByteOffsetOf(sequences), boundaries, kInt64);
  const int64_t bytes = std::ssize(tokens.bytes);
  const bool ends_with_last =
      sequences == 0 ? bytes == 0
                     : offsets[sequences - 1] == bytes - lengths[sequences - 1] * type->width;
  if (!ends_with_last || bytes % type->width != 0) {
    return BadInput(tokens.name, " has ", bytes, " bytes, which is not where ", index.name,
                    " has it end. Is it cut short?");
  }
  const auto start = [=, width = type->width](int64_t document) -> int64_t {
    const int64_t sequence = firsts[document];
    if (sequence < 0 || sequence > sequences) return -1;
    return (sequence == sequences ? bytes : offsets[sequence]) / width;
  };
  TokenFile file{TokenArray(tokens, 0, bytes / type->width, *type), "Megatron"};
  if (boundaries > 0) file.examples = {index.name, boundaries - 1, start};
  return file;
}

}  // namespace tessera
