// Simulates a whole pipelined step. It takes the trace of one rank of each pipeline stage, and
// replays the traces' actions in the order of the pipeline schedule.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "parallel/network.h"
#include "trainer/pipeline/schedule.h"
#include "trainer/planner/rank_trace.h"

namespace tessera {

// The collectives of one rank on one group, in one step.
struct Traffic {
  int ranks = 0;
  int hosts = 0;
  int64_t calls = 0;
  int64_t bytes = 0;  // The full size of the collectives' tensors.
  double seconds = 0;
  double exposed_seconds = 0;  // The time for which the rank waits for them.
};

class PipelineSimulation {
 public:
  struct Member {
    int rank;
    // Not owned. It may be the trace of another stage that does the same work. It may also have
    // fewer micro-batches, of which the last but one then stands for those that are left out.
    const RankTrace* trace;
  };

  // `members` is indexed by pipeline stage.
  PipelineSimulation(std::vector<Member> members, PipelineSchedule schedule,
                     const Network& network);

  double seconds() const { return seconds_; }
  // The share of a step for which the stages wait for each other, on average.
  double bubble() const;

  Memory PeakOf(int stage) const;
  TimeSpent SpentBy(int stage) const;
  std::map<std::string, Traffic> TrafficOf(int stage) const;
  // A stage's timeline. After `most` intervals, each further action appears without the intervals
  // nested in it.
  std::vector<Interval> IntervalsOf(int stage, size_t most) const;

 private:
  struct Entry {
    const TraceSegment* segment;
    const Action* action;  // Null for the work before and after the pipeline schedule.
    double begin;
  };

  const TraceSegment& StretchOf(int stage, Action action) const;
  // Runs the stage's next action. Returns false if none is left, or if its input has not been sent
  // yet.
  bool Advance(int stage, std::map<Action, double>& arrivals);
  double EndOf(int stage) const;
  double TransferSeconds(int stage, const Entry& entry, int64_t bytes) const;

  std::vector<Member> members_;
  PipelineSchedule schedule_;
  Network network_;
  int micro_batches_ = 0;
  std::vector<std::vector<Entry>> entries_;  // By stage.
  double seconds_ = 0;
};

}  // namespace tessera
