// Partitions a model for pipeline parallelism. Here a Stage is one step of the model's forward,
// such as the embedding or a block. A chunk is a run of consecutive stages, which PyTorch would
// call a pipeline stage, and chunk c runs on pipeline rank c % ranks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/model.h"
#include "trainer/pipeline/schedule.h"

namespace tessera {

// The fields are those of configs/config.proto, which describes them.
struct PipelineOptions {
  enum class Schedule : uint8_t { kGPipe, kOneForwardOneBackward, kZeroBubble };

  bool operator==(const PipelineOptions&) const = default;

  Schedule schedule = Schedule::kOneForwardOneBackward;
  int chunks_per_rank = 1;
  std::vector<std::string> split_before;
  bool reduce_once = false;
};

class Partition {
 public:
  // With one rank there is one chunk, and each backward follows its forward, whatever the options.
  static absl::StatusOr<Partition> Create(const std::vector<Stage>& stages,
                                          const PipelineOptions& options, int ranks);

  int ChunkOf(size_t stage) const { return chunks_[stage]; }
  int RankOf(size_t stage) const { return chunks_[stage] % ranks_; }
  int ranks() const { return ranks_; }
  bool reduces_once() const { return ranks_ > 1 && options_.reduce_once; }
  bool defers_weights() const {
    return ranks_ > 1 && options_.schedule == PipelineOptions::Schedule::kZeroBubble;
  }

  PipelineSchedule ForTraining(int micro_batches) const;
  PipelineSchedule ForEvaluation(int micro_batches) const;

  // Such as "1F1B over 8 micro-batches with a bubble of 11%, cut before model.layers.2".
  std::string Describe(int micro_batches) const;

 private:
  PipelineOptions options_;  // `split_before` lists every cut, even automatic ones.
  int ranks_ = 1;
  std::vector<int> chunks_;  // The chunk of each stage.
};

}  // namespace tessera
