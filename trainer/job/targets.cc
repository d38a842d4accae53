#include "trainer/job/targets.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/base/catching.h"
#include "trainer/job/runner.h"

namespace tessera {
namespace {

// Reads until it finds a target, which is at once unless the data is at fault.
bool HasTargets(const Model& model, const BatchSource& source, Range positions) {
  constexpr int64_t kMaxAtOnce = 16;
  const std::vector<LossTerm> terms = model.LossTerms();
  for (int64_t begin = positions.begin, count = 1; begin < positions.end;
       begin += std::exchange(count, std::min(2 * count, kMaxAtOnce))) {
    const absl::StatusOr<Batch> batch =
        Catching([&] { return source.Read({begin, std::min(begin + count, positions.end)}); });
    // An error is reported when the run gets to that sample, with the steps before it saved.
    if (!batch.ok() || std::ranges::any_of(terms, [&](const LossTerm& term) {
          return IsPrimary(term) && term.count(*batch) > 0;
        })) {
      return true;
    }
  }
  return false;
}

}  // namespace

absl::Status CheckTargets(const Model& model, const BatchSource* train,
                          const BatchSource* validation) {
  // A source may draw its targets anew in each pass, so one short pass does not tell.
  constexpr int64_t kMinSamples = 1000;
  constexpr const char* kCause =
      " has no target: its label mask hides all, or data.truncate has cut them off, or their terms "
      "of the loss have the weight 0.";
  for (const BatchSource* part : train ? train->Parts() : std::vector<const BatchSource*>()) {
    if (HasTargets(model, *part, {0, std::max(part->size(), kMinSamples)})) continue;
    return BadInput("The training data", part == train ? "" : " in " + part->Describe(), kCause);
  }
  if (validation != nullptr && !HasTargets(model, *validation, {0, validation->size()})) {
    return BadInput("The validation data", kCause);
  }
  return absl::OkStatus();
}

}  // namespace tessera
