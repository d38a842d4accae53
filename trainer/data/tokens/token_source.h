// A BatchSource for language models. A batch has "tokens" and, shifted by one, "targets", both
// [batch, sequence_length].
//
// Sample i of a file is its tokens from i * sequence_length to (i + 1) * sequence_length inclusive,
// or if the file is packed, a row of whole examples. No sample spans two files. If any file is
// packed, batches also have "positions", which restart at 0 with each example. A target that is
// masked or is padding is kIgnoredTarget.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/batch_source.h"
#include "trainer/data/tokens/packing.h"
#include "trainer/data/tokens/token_file.h"

namespace tessera {

struct TokenSourceOptions {
  bool Packs(const TokenFile& file) const {
    return pack.value_or(file.has_chats() || file.has_pairs);
  }

  int64_t sequence_length = 1;
  std::optional<uint64_t> shuffle_seed;  // Without one, samples come in order.
  // A token id of this or more is an error: at startup if a spot check finds it, and otherwise when
  // it is read.
  std::optional<int64_t> vocab_size;
  std::optional<bool> pack;
  LongExamples long_examples = LongExamples::kRefuse;
  bool needs_positions = false;  // Always return "positions", to mix with a packed source.
  std::string remark;            // Appended to the source's description.
};

absl::StatusOr<std::unique_ptr<BatchSource>> MakeTokenSource(std::vector<TokenFile> files,
                                                             const TokenSourceOptions& options);

}  // namespace tessera
