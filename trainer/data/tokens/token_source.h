// Samples for a language model: "tokens" and, shifted by one, "targets", both [samples, length].
//
// Sample i of a file is its tokens i * length to i * length + length, or if the file is packed, a
// row of whole examples. None spans two files. If any file is packed, the samples have "positions"
// too. A target that is masked, or padding, is kIgnoredTarget.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/batch_source.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

struct TokenSourceOptions {
  bool Packs(const TokenFile& file) const { return pack.value_or(file.has_chats()); }

  int64_t sequence_length = 1;
  std::optional<uint64_t> shuffle_seed;  // Without one, samples come in order.
  // A token beyond it is an error: at once if a spot check finds it, and otherwise when it is read.
  std::optional<int64_t> vocab_size;
  std::optional<bool> pack;
  bool truncate = false;
  bool needs_positions = false;  // Even if no file is packed, to mix with a source that has some.
  std::string remark;            // For the end of its description.
};

absl::StatusOr<std::unique_ptr<BatchSource>> MakeTokenSource(std::vector<TokenFile> files,
                                                             const TokenSourceOptions& options);

}  // namespace tessera
