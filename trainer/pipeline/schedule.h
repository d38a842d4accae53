// Pipeline schedules as data: a list of actions for each rank. Nothing here touches a tensor or
// communicates; RunSchedule in executor.h executes a schedule.
//
//   const auto work = OneForwardOneBackward({.ranks = 4, .micro_batches = 8});
//   const PipelineSchedule schedule = PipelineSchedule::Create(work).value();
//
// A model is cut into chunks, and chunk c is on rank c % ranks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

struct Action {
  // A send follows its chunk's forward or backward, and a receive precedes it. In a schedule with
  // kWeights, a backward leaves the weights' gradients to that action.
  enum Kind : uint8_t {
    kForward,
    kBackward,
    kWeights,
    kSendOutputs,
    kReceiveInputs,
    kSendGradients,
    kReceiveGradients
  };

  bool is_transfer() const { return kind > kWeights; }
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
  int chunks_per_rank = 1;  // Must be 1 if there is one rank.
  int micro_batches = 1;
};

// These functions return each rank's forwards and backwards, without transfers. Each chunk takes
// the micro-batches in order.

// All forwards, and then all backwards.
std::vector<Actions> GPipe(const PipelineShape& shape);
// 1F1B: once the pipeline is full, forwards and backwards alternate. With several chunks per rank,
// this is interleaved 1F1B.
std::vector<Actions> OneForwardOneBackward(const PipelineShape& shape);
// 1F1B with more forwards at the start, and with the weights' gradients held back to fill the end.
// A rank is then idle for little more than the forwards of the ranks before it.
std::vector<Actions> ZeroBubble(const PipelineShape& shape);
std::vector<Actions> ForwardOnly(const PipelineShape& shape);

struct PipelineSchedule {
  // Simulates `work`, each rank's forwards and backwards, and inserts the sends and receives. It is
  // an error if the lists are incomplete, or would deadlock.
  //
  // All ranks have their transfers in the same global order, so a single process group can carry
  // them, even if a send blocks until its receive is posted.
  static absl::StatusOr<PipelineSchedule> Create(const std::vector<Actions>& work);

  std::vector<Actions> actions;  // By rank.
  int chunks = 0;
  // The fraction of the time that ranks are idle, assuming that all chunks cost the same, a whole
  // backward takes as long as two forwards, and transfers are free.
  double bubble = 0;
};

}  // namespace tessera
