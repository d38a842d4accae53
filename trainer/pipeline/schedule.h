// Pipeline schedules, as data: for each rank, a list of actions. It is arithmetic only.
//
//   const auto schedule = OneForwardOneBackward({.ranks = 4, .micro_batches = 8});
//   const PipelineSchedule timetable = PipelineSchedule::Create(schedule).value();  // For
//   RunSchedule.
//
// A model is cut into chunks, and chunk c is on rank c % ranks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

struct Action {
  // A send follows the work of its chunk, and a receive comes before it.
  enum Kind : uint8_t {
    kForward,
    kBackward,
    kSendOutputs,
    kReceiveInputs,
    kSendGradients,
    kReceiveGradients
  };

  std::string ToString() const;  // Such as "F2.0", for chunk 2 and micro-batch 0.
  std::string Describe() const;  // Such as "forward 2.0".
  auto operator<=>(const Action&) const = default;

  Kind kind;
  int chunk;
  int micro_batch;
};

using Actions = std::vector<Action>;

struct PipelineShape {
  int chunks() const { return ranks * chunks_per_rank; }

  int ranks = 1;
  int chunks_per_rank = 1;  // 1 if there is one rank.
  int micro_batches = 1;
};

// The forwards and backwards of each rank. Each chunk takes the micro-batches in order.

// All forwards, and then all backwards.
std::vector<Actions> GPipe(const PipelineShape& shape);
// Once the pipeline is full, they take turns. With several chunks a rank it is interleaved 1F1B.
std::vector<Actions> OneForwardOneBackward(const PipelineShape& shape);
std::vector<Actions> ForwardOnly(const PipelineShape& shape);

struct PipelineSchedule {
  // Plays the lists through, and adds the transfers. It is an error if they are incomplete, or
  // would deadlock.
  //
  // All ranks have their transfers in one order, so a single group can carry them, even if a send
  // waits for its receive.
  static absl::StatusOr<PipelineSchedule> Create(const std::vector<Actions>& work);

  std::vector<Actions> actions;  // By rank.
  int chunks = 0;
  // The share of the time that ranks wait, if the chunks are alike, a backward takes as long as two
  // forwards, and transfers are free.
  double bubble = 0;
};

}  // namespace tessera
