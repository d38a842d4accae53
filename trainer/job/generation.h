// Continues a prompt with a job's model, a token at a time, under the job's own layout.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "trainer/job/runner.h"

namespace tessera {

using TokenIds = std::vector<int64_t>;

struct SamplingOptions {
  int64_t max_tokens = 0;
  double temperature = 0;  // 0 takes the likeliest token.
  uint64_t seed = 0;
  std::set<int64_t> stop_ids;
};

// It is an error if the model cannot generate, or cannot take this prompt.
absl::Status CheckPrompt(const Model& model, const TokenIds& prompt);

// Returns the new tokens, without the one that stopped them. It also stops at the model's last
// position. A collective, in which every rank runs the same prompt.
absl::StatusOr<TokenIds> Continue(Runner& runner, const Group& everyone, const TokenIds& prompt,
                                  const SamplingOptions& options);

}  // namespace tessera
