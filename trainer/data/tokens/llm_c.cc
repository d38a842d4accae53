#include <cstdint>
#include <vector>

#include "parallel/status.h"
#include "trainer/data/tokens/formats.h"

namespace tessera {
namespace {

// The header is 256 int32: a magic number, a version and the number of tokens.
constexpr int64_t kLlmCHeaderBytes = 1024;
constexpr TokenType kHeaderType{.width = 4};
constexpr int64_t kGpt2Magic = 20240520;
constexpr int64_t kLlama3Magic = 20240801;

}  // namespace

bool IsLlmC(std::string_view head) {
  const int64_t magic = head.size() < 4 ? 0 : kHeaderType.Decode(head)[0];
  return magic == kGpt2Magic || magic == kLlama3Magic;
}

absl::StatusOr<TokenFile> ParseLlmC(const DataFile& file) {
  const int64_t bytes = file.size() - kLlmCHeaderBytes;
  if (bytes < 0) return BadInput(file.name(), " is cut short within its header.");
  TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> header,
                           TokenArray(file, 0, 3, kHeaderType).Read({0, 3}));
  const bool is_gpt2 = header[0] == kGpt2Magic;
  if (header[1] != (is_gpt2 ? 1 : 7)) {
    return BadInput(file.name(), " has the unknown llm.c version ", header[1], ".");
  }
  const TokenType type{.width = is_gpt2 ? 2 : 4};
  if (const int64_t stated = header[2] * type.width; bytes != stated) {
    return BadInput(file.name(), bytes < stated ? " is cut short" : " is too long", ": it has ",
                    bytes, " bytes after its header, which says ", stated, ".");
  }
  return TokenFile{TokenArray(file, kLlmCHeaderBytes, header[2], type), "llm.c"};
}

}  // namespace tessera
