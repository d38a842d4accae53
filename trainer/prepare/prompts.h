// Generates text: tokenizes prompts once, and then has a job's model continue them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "parallel/group.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/job/generation.h"
#include "trainer/report/metrics.h"

namespace tessera {

// Both functions are collectives.
class Prompts {
 public:
  // Without a tokenizer among the model's `side_files`, the tokens are bytes.
  static absl::StatusOr<Prompts> Encode(const Group& everyone, const config::Generate& generate,
                                        uint64_t seed, const Model& model, SideFiles side_files);

  absl::StatusOr<Generations> Continue(Runner& runner) const;

 private:
  Group everyone_;
  SideFiles tokenizer_;  // Empty for bytes.
  std::vector<std::string> texts_;
  std::vector<TokenIds> ids_;
  SamplingOptions options_;
};

}  // namespace tessera
