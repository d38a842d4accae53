#include "trainer/data/llm_c.h"

#include <cstdint>

#include "parallel/status.h"

namespace tessera {
namespace {

// The header is 256 int32: a magic number, a version and the number of tokens.
constexpr int64_t kHeaderBytes = 1024;
constexpr int64_t kGpt2Magic = 20240520;
constexpr int64_t kLlama3Magic = 20240801;

}  // namespace

bool IsLlmC(const MappedFile& file) {
  const int64_t magic = file.bytes.size() < 4 ? 0 : TokenArray(file, 0, 1, {.width = 4})[0];
  return magic == kGpt2Magic || magic == kLlama3Magic;
}

absl::StatusOr<TokenFile> ParseLlmC(const MappedFile& file) {
  const int64_t bytes = std::ssize(file.bytes) - kHeaderBytes;
  if (bytes < 0) return BadInput(file.name, " is cut short within its header.");
  const TokenArray header(file, 0, 3, {.width = 4});
  const bool is_gpt2 = header[0] == kGpt2Magic;
  if (header[1] != (is_gpt2 ? 1 : 7)) {
    return BadInput(file.name, " has the unknown llm.c version ", header[1], ".");
  }
  const TokenType type{.width = is_gpt2 ? 2 : 4};
  if (const int64_t stated = header[2] * type.width; bytes != stated) {
    return BadInput(file.name, bytes < stated ? " is cut short" : " is too long", ": it has ",
                    bytes, " bytes after its header, which says ", stated, ".");
  }
  return TokenFile{TokenArray(file, kHeaderBytes, header[2], type), "llm.c"};
}

}  // namespace tessera
