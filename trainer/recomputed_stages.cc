#include "trainer/recomputed_stages.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "parallel/status.h"
#include "trainer/checkpoint/rules.h"

namespace tessera {

absl::StatusOr<std::vector<bool>> RecomputedStages(const std::vector<Stage>& stages,
                                                   const RecomputeOptions& options) {
  std::vector<bool> chosen;
  std::vector<std::string> names;
  int64_t blocks = 0;
  for (const Stage& stage : stages) {
    const bool is_due = stage.is_block && options.every > 0 && blocks++ % options.every == 0;
    chosen.push_back(is_due ||
                     std::ranges::any_of(options.patterns, [&](const std::string& pattern) {
                       return Matches(pattern, stage.name);
                     }));
    names.push_back(stage.name);
  }
  if (options.every > 0 && blocks == 0) {
    return BadInput(
        "recompute.every is ", options.every,
        ", but the model calls none of its stages a block. Name them in recompute.stages.");
  }
  for (const std::string& pattern : options.patterns) {
    if (std::ranges::any_of(names,
                            [&](const std::string& name) { return Matches(pattern, name); })) {
      continue;
    }
    return BadInput("recompute.stages has \"", pattern, "\", which matches none of ",
                    absl::StrJoin(names, ", "), ".");
  }
  return chosen;
}

}  // namespace tessera
