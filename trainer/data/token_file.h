// Files of tokens, mapped into memory.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace tessera {

struct TokenFile {
  std::string name;
  std::span<const uint8_t> tokens;
  std::shared_ptr<const void> mapping;     // Keeps `tokens` valid.
  std::pair<uint64_t, uint64_t> identity;  // Its device and inode.
};

// Opens the .txt files that the patterns name, in their order and by name within each. A pattern is
// a file's name or a glob, may begin with ~, and must match something.
absl::StatusOr<std::vector<TokenFile>> OpenTokenFiles(const std::vector<std::string>& patterns);

}  // namespace tessera
