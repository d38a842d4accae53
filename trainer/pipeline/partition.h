// Cuts a model's stages into the chunks of a pipeline.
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
  enum class Schedule : uint8_t { kGPipe, kOneForwardOneBackward };

  bool operator==(const PipelineOptions&) const = default;

  Schedule schedule = Schedule::kOneForwardOneBackward;
  int chunks_per_rank = 1;
  std::vector<std::string> split_before;
};

class Partition {
 public:
  // With one rank there is one chunk, and each backward follows its forward, whatever the options.
  static absl::StatusOr<Partition> Create(const std::vector<Stage>& stages,
                                          const PipelineOptions& options, int ranks);

  int ChunkOf(size_t stage) const { return chunks_[stage]; }
  int RankOf(size_t stage) const { return chunks_[stage] % ranks_; }
  int ranks() const { return ranks_; }

  PipelineSchedule ForTraining(int micro_batches) const;
  PipelineSchedule ForEvaluation(int micro_batches) const;

  // Such as "1F1B over 8 micro-batches with a bubble of 11%, cut before model.layers.2".
  std::string Describe(int micro_batches) const;

 private:
  PipelineOptions options_;  // With every cut in `split_before`.
  int ranks_ = 1;
  std::vector<int> chunks_;  // By stage.
};

}  // namespace tessera
