#include "trainer/pipeline/partition.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/name_patterns.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Cuts = std::set<std::string>;

// Spreads the blocks over the chunks as evenly as possible, or all stages if there are fewer blocks
// than chunks. The remainder goes to the first chunks, because the last also computes the loss.
Cuts EvenCuts(const std::vector<Stage>& stages, int64_t chunks) {
  const bool by_block = std::ranges::count_if(stages, &Stage::is_block) >= chunks;
  std::vector<std::string> names;
  for (const Stage& stage : stages) {
    if (stage.is_block || !by_block) names.push_back(stage.name);
  }
  const int64_t count = std::ssize(names);
  Cuts cuts;
  for (int64_t chunk = 1; chunk < chunks; ++chunk) {
    cuts.insert(names[chunk * (count / chunks) + std::min(chunk, count % chunks)]);
  }
  return cuts;
}

absl::StatusOr<Cuts> CutsFor(const std::vector<Stage>& stages, const PipelineOptions& options,
                             int ranks) {
  const int64_t chunks = int64_t{ranks} * options.chunks_per_rank;
  const std::string needs =
      absl::StrCat("pipeline.degree is ", ranks,
                   options.chunks_per_rank == 1
                       ? ""
                       : absl::StrCat(" and pipeline.chunks_per_rank is ", options.chunks_per_rank),
                   ", which takes ", chunks, " chunks");
  if (chunks > std::ssize(stages)) {
    return BadInput(needs, ", but the model has only ", stages.size(), " stages. Use fewer.");
  }
  if (options.split_before.empty()) return EvenCuts(stages, chunks);
  std::vector<std::string> names;
  for (size_t i = 1; i < stages.size(); ++i) names.push_back(stages[i].name);
  TESSERA_ASSIGN_OR_RETURN(Cuts cuts, ChooseNames("pipeline.split_before", options.split_before,
                                                  names, "the stages after the first"));
  if (std::ssize(cuts) + 1 == chunks) return cuts;
  return BadInput("pipeline.split_before cuts the model into ", cuts.size() + 1, " chunks, but ",
                  needs, ". Name ", chunks - 1, " of its stages.");
}

}  // namespace

absl::StatusOr<Partition> Partition::Create(const std::vector<Stage>& stages,
                                            const PipelineOptions& options, int ranks) {
  Partition partition;
  partition.ranks_ = ranks;
  Cuts cuts;
  if (ranks > 1) {
    TESSERA_ASSIGN_OR_RETURN(cuts, CutsFor(stages, options, ranks));
    partition.options_ = {options.schedule, options.chunks_per_rank, {}, options.reduce_once};
  }
  std::vector<std::string>& made = partition.options_.split_before;
  for (const Stage& stage : stages) {
    if (cuts.contains(stage.name)) made.push_back(stage.name);
    partition.chunks_.push_back(static_cast<int>(made.size()));
  }
  if (std::ssize(made) + 1 == int64_t{ranks} * partition.options_.chunks_per_rank) return partition;
  return BadInput("pipeline.degree is ", ranks, ", but the model's stages have no distinct names.");
}

PipelineSchedule Partition::ForTraining(int micro_batches) const {
  const auto plan =
      std::array{GPipe, OneForwardOneBackward, ZeroBubble}[static_cast<size_t>(options_.schedule)];
  return PipelineSchedule::Create(plan({ranks_, options_.chunks_per_rank, micro_batches})).value();
}

PipelineSchedule Partition::ForEvaluation(int micro_batches) const {
  return PipelineSchedule::Create(ForwardOnly({ranks_, options_.chunks_per_rank, micro_batches}))
      .value();
}

std::string Partition::Describe(int micro_batches) const {
  return absl::StrFormat(
      "%s%s over %s with a bubble of %.0f%%, cut before %s",
      options_.chunks_per_rank > 1 ? "interleaved " : "",
      std::array{"GPipe", "1F1B", "zero-bubble"}[static_cast<size_t>(options_.schedule)],
      micro_batches == 1 ? "1 micro-batch (see data.micro_batch_size)"
                         : absl::StrCat(micro_batches, " micro-batches"),
      100 * ForTraining(micro_batches).bubble, absl::StrJoin(options_.split_before, ", "));
}

}  // namespace tessera
