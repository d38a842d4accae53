#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/status.h"
#include "trainer/data/tokens/formats.h"

namespace tessera {
namespace {

constexpr std::string_view kMegatronMagic("MMIDIDX\0\0", 9);
constexpr int64_t kVersionAt = 9;
constexpr int64_t kTypeAt = 17;
constexpr int64_t kCountsAt = 18;
constexpr int64_t kMegatronHeaderBytes = 34;
constexpr TokenType kInt32{.width = 4, .is_signed = true};
constexpr TokenType kInt64{.width = 8, .is_signed = true};

std::optional<TokenType> TypeOf(int code) {
  if (code == 1) return TokenType{.width = 1};
  if (code == 8) return TokenType{.width = 2};
  if (code >= 2 && code <= 5) return TokenType{.width = 1 << (code - 2), .is_signed = true};
  return std::nullopt;
}

// The index lists each document's first sequence, and each sequence's offset in bytes.
struct DocumentStarts {
  // Returns each document's first token offset, or -1 where the index points to no sequence.
  absl::StatusOr<std::vector<int64_t>> operator()(Range documents) const {
    TESSERA_ASSIGN_OR_RETURN(std::vector<int64_t> starts, firsts.Read(documents));
    Range loaded;
    std::vector<int64_t> bytes;
    const int64_t end = std::min(std::ranges::max(starts), offsets.size() - 1) + 1;
    for (int64_t& start : starts) {
      const int64_t sequence = start;
      if (sequence < 0 || sequence >= offsets.size()) {
        start = sequence == offsets.size() ? tokens.size() : -1;
        continue;
      }
      if (sequence < loaded.begin || sequence >= loaded.end) {
        loaded = {sequence, std::min(sequence + kChunkValues, end)};
        TESSERA_ASSIGN_OR_RETURN(bytes, offsets.Read(loaded));
      }
      start = bytes[sequence - loaded.begin] / tokens.type().width;
    }
    return starts;
  }

  TokenArray firsts;
  TokenArray offsets;
  TokenArray tokens;
};

}  // namespace

bool IsMegatronIndex(std::string_view head) { return head.starts_with(kMegatronMagic); }

absl::StatusOr<TokenFile> ParseMegatron(const DataFile& tokens, const DataFile& index) {
  TESSERA_ASSIGN_OR_RETURN(const std::string head, index.ReadHead(kMegatronHeaderBytes));
  if (!IsMegatronIndex(head)) {
    return BadInput(index.name(), " is beside ", tokens.name(), ", but is no Megatron index.");
  }
  if (index.size() < kMegatronHeaderBytes) {
    return BadInput(index.name(), " is cut short within its header.");
  }
  if (const int64_t version = kInt64.Decode(head.substr(kVersionAt))[0]; version != 1) {
    return BadInput(index.name(), " has version ", version, ", and only 1 is known.");
  }
  const int code = static_cast<uint8_t>(head[kTypeAt]);
  const std::optional<TokenType> type = TypeOf(code);
  if (!type) {
    return BadInput(index.name(), " has the dtype code ", code,
                    ", which is not that of an integer.");
  }
  const std::vector<int64_t> counts = kInt64.Decode(head.substr(kCountsAt));
  const int64_t sequences = counts[0];
  const int64_t boundaries = counts[1];
  if (sequences < 0 || sequences > index.size() || boundaries < 0 || boundaries > index.size() ||
      kMegatronHeaderBytes + 12 * sequences + 8 * boundaries > index.size()) {
    return BadInput(index.name(), " is cut short or damaged: ", index.size(),
                    " bytes cannot hold its ", sequences, " sequences and ", boundaries,
                    " document boundaries.");
  }
  const TokenArray lengths(index, kMegatronHeaderBytes, sequences, kInt32);
  const TokenArray offsets(index, lengths.ByteOffsetOf(sequences), sequences, kInt64);
  const TokenArray firsts(index, offsets.ByteOffsetOf(sequences), boundaries, kInt64);
  const int64_t bytes = tokens.size();
  bool ends_with_last = bytes == 0;
  if (sequences > 0) {
    TESSERA_ASSIGN_OR_RETURN(const int64_t offset, offsets.At(sequences - 1));
    TESSERA_ASSIGN_OR_RETURN(const int64_t length, lengths.At(sequences - 1));
    ends_with_last = offset == bytes - length * type->width;
  }
  if (!ends_with_last || bytes % type->width != 0) {
    return BadInput(tokens.name(), " has ", bytes, " bytes, which is not where ", index.name(),
                    " has it end. Is it cut short?");
  }
  TokenFile file{TokenArray(tokens, 0, bytes / type->width, *type), "Megatron"};
  if (boundaries > 0) {
    file.examples = {index, boundaries - 1, DocumentStarts{firsts, offsets, file.tokens}};
  }
  return file;
}

}  // namespace tessera
