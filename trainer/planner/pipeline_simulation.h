// Puts the solos of a pipeline's stages together into a whole step.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "parallel/network.h"
#include "trainer/pipeline/schedule.h"
#include "trainer/planner/rank_trace.h"

namespace tessera {

// Of one rank on one group, in a step.
struct Traffic {
  int ranks = 0;
  int hosts = 0;
  int64_t calls = 0;
  int64_t bytes = 0;  // Of the calls' whole tensors.
  double seconds = 0;
  double exposed_seconds = 0;  // The rank waits so long for them.
};

class PipelineSimulation {
 public:
  struct Member {
    int rank;
    // It may be that of another stage with like work, and have only three micro-batches: the first,
    // the last, and one for all between.
    const RankTrace* trace;
  };

  // `members` is by stage.
  PipelineSimulation(std::vector<Member> members, PipelineSchedule schedule,
                     const Network& network);

  double seconds() const { return seconds_; }
  // The share of a step for which the stages wait for each other, on average.
  double bubble() const;

  Memory PeakOf(int stage) const;
  std::map<std::string, Traffic> TrafficOf(int stage) const;
  // Once there are more than `most`, an action has none within it.
  std::vector<Interval> IntervalsOf(int stage, size_t most) const;

 private:
  struct Entry {
    const Stretch* stretch;
    const Action* action;  // Null before and after the timetable.
    double begin;
  };

  const Stretch& StretchOf(int stage, Action action) const;
  // Takes the stage's next action, unless it has to wait for one that is not taken yet.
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
