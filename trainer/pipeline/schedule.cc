#include "trainer/pipeline/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "parallel/range.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// Builds a schedule in which a rank runs `lead(rank)` warm-up forwards, and then one forward before
// each backward. Micro-batches go through a rank's chunks in rounds of `ranks` micro-batches. The
// last round is planned as if it were full; dropping the surplus work cannot cause a deadlock. With
// `splits`, the weights' gradients trail so far that each rank holds as much as the first.
std::vector<Actions> InRounds(const PipelineShape& shape, const std::function<int(int)>& lead,
                              bool splits = false) {
  const auto [ranks, own_chunks, micro_batches] = shape;
  const int count = static_cast<int>(RoundUp(micro_batches, ranks)) * own_chunks;
  std::vector<Actions> work(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const auto add = [&](Action::Kind kind, int number) {
      const int turn = number / ranks % own_chunks;
      const int micro_batch = number / shape.chunks() * ranks + number % ranks;
      if (number < 0 || micro_batch >= micro_batches) return;
      const int chunk = kind == Action::kForward ? turn : own_chunks - 1 - turn;
      work[rank].push_back({kind, chunk * ranks + rank, micro_batch});
    };
    const int ahead = std::min(lead(rank), count);
    const int held = splits ? std::min(lead(0), count) : ahead;
    for (int number = 0; number < count + held; ++number) {
      add(Action::kForward, number);
      add(Action::kBackward, number - ahead);
      if (splits) add(Action::kWeights, number - held);
    }
  }
  return work;
}

// The warm-up forwards of a rank. Several chunks on a rank need more of them anyway.
int Lead(const PipelineShape& shape, int rank, double for_each_later) {
  const int later = shape.ranks - 1 - rank;
  return shape.chunks_per_rank == 1 ? static_cast<int>(std::ceil(for_each_later * later))
                                    : 2 * later + shape.chunks() - shape.ranks;
}

// Simulates a schedule, to find when each action ends if every rank runs it as early as possible.
class DryRun {
 public:
  DryRun(const std::vector<Actions>& work, int chunks)
      : chunks_(chunks), splits_(std::ranges::count(work[0], Action::kWeights, &Action::kind) > 0) {
    std::vector<size_t> done(work.size());
    std::vector<int64_t> clocks(work.size());
    for (size_t before = SIZE_MAX; ends_.size() != before;) {
      before = ends_.size();
      for (size_t rank = 0; rank < work.size(); ++rank) {
        while (done[rank] < work[rank].size() && Try(work[rank][done[rank]], clocks[rank])) {
          ++done[rank];
        }
      }
    }
  }

  int64_t Duration(const Action& action) const {
    return action.kind == Action::kBackward && !splits_ ? 2 : 1;
  }

  std::optional<int64_t> EndOf(const Action& action) const {
    const auto end = ends_.find(action);
    return end == ends_.end() ? std::nullopt : std::optional(end->second);
  }

 private:
  bool Try(const Action& action, int64_t& clock) {
    const auto [kind, chunk, micro_batch] = action;
    const int source = kind == Action::kForward ? chunk - 1 : chunk + 1;
    std::optional<int64_t> ready = 0;
    if (source >= 0 && source < chunks_) ready = EndOf({kind, source, micro_batch});
    if (source == chunks_) ready = EndOf({Action::kForward, chunk, micro_batch});
    if (kind == Action::kWeights) ready = EndOf({Action::kBackward, chunk, micro_batch});
    if (ready) ends_[action] = clock = std::max(clock, *ready) + Duration(action);
    return ready.has_value();
  }

  int chunks_;
  bool splits_;
  std::map<Action, int64_t> ends_;
};

// Checks that each action is on the right rank, and occurs once for every chunk. Returns the number
// of chunks.
absl::StatusOr<int> CheckComplete(const std::vector<Actions>& work) {
  const int ranks = static_cast<int>(work.size());
  std::map<Action, int> counts;
  int chunks = ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Action& action : work[rank]) {
      if (action.is_transfer() || action.chunk < 0 || action.chunk % ranks != rank ||
          (ranks == 1 && action.chunk > 0)) {
        return BadInput("A schedule cannot give ", action.ToString(), " to rank ", rank, " of ",
                        ranks, ".");
      }
      ++counts[action];
      chunks = std::max(chunks, action.chunk + 1);
    }
  }
  for (const auto& [action, count] : counts) {
    const Action next{action.kind, (action.chunk + 1) % chunks, action.micro_batch};
    if (count > 1) return BadInput("The schedule repeats ", action.ToString(), ".");
    if (!counts.contains(next)) return BadInput("The schedule lacks ", next.ToString(), ".");
  }
  return chunks;
}

}  // namespace

std::string Action::ToString() const {
  return absl::StrCat(std::array{"F", "B", "W", "SF", "RF", "SB", "RB"}[kind], chunk, ".",
                      micro_batch);
}

std::string Action::Describe() const {
  return absl::StrCat(std::array{"forward", "backward", "weight gradients", "send outputs",
                                 "receive inputs", "send gradients", "receive gradients"}[kind],
                      " ", chunk, ".", micro_batch);
}

std::vector<Actions> GPipe(const PipelineShape& shape) {
  return InRounds(shape, [](int) { return INT32_MAX; });
}

std::vector<Actions> OneForwardOneBackward(const PipelineShape& shape) {
  return InRounds(shape, [&](int rank) { return Lead(shape, rank, /*for_each_later=*/1); });
}

std::vector<Actions> ZeroBubble(const PipelineShape& shape) {
  return InRounds(
      shape, [&](int rank) { return Lead(shape, rank, /*for_each_later=*/1.5); }, /*splits=*/true);
}

std::vector<Actions> ForwardOnly(const PipelineShape& shape) {
  std::vector<Actions> work = GPipe(shape);
  for (Actions& actions : work) {
    std::erase_if(actions, [](const Action& action) { return action.kind != Action::kForward; });
  }
  return work;
}

absl::StatusOr<PipelineSchedule> PipelineSchedule::Create(const std::vector<Actions>& work) {
  TESSERA_ASSIGN_OR_RETURN(const int chunks, CheckComplete(work));
  const DryRun dry_run(work, chunks);
  const int ranks = static_cast<int>(work.size());
  // Each rank's actions, ordered by start time. At equal times the transfers come first, ordered by
  // the sender's rank.
  std::vector<std::map<std::pair<int64_t, int>, Action>> timed(ranks);
  int64_t busy = 0;
  int64_t length = 1;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Action& action : work[rank]) {
      const std::optional<int64_t> end = dry_run.EndOf(action);
      if (!end) {
        return BadInput("The schedule deadlocks: rank ", rank, " would wait for ever to run ",
                        action.ToString(), ".");
      }
      timed[rank][{*end - dry_run.Duration(action), ranks}] = action;
      busy += dry_run.Duration(action);
      length = std::max(length, *end);

      const auto [kind, chunk, micro_batch] = action;
      const bool forward = kind == Action::kForward;
      const int next = forward ? chunk + 1 : chunk - 1;
      if (kind == Action::kWeights || next < 0 || next == chunks) continue;
      timed[rank][{*end, rank}] = {forward ? Action::kSendOutputs : Action::kSendGradients, chunk,
                                   micro_batch};
      timed[next % ranks][{*end, rank}] = {
          forward ? Action::kReceiveInputs : Action::kReceiveGradients, next, micro_batch};
    }
  }
  PipelineSchedule schedule{std::vector<Actions>(ranks), chunks,
                            1 - static_cast<double>(busy) / static_cast<double>(length * ranks)};
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& [time, action] : timed[rank]) schedule.actions[rank].push_back(action);
  }
  return schedule;
}

}  // namespace tessera
