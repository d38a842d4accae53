#include "trainer/planner/pipeline_simulation.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

namespace tessera {
namespace {

using Kind = Interval::Kind;

bool IsTransfer(const Action* action) { return action != nullptr && action->is_transfer(); }

// The send that delivers an action's input, if it has one.
std::optional<Action> SourceOf(const Action& action, int chunks) {
  const auto [kind, chunk, micro_batch] = action;
  if (kind == Action::kForward && chunk > 0) {
    return {{Action::kSendOutputs, chunk - 1, micro_batch}};
  }
  if (kind != Action::kBackward || chunk + 1 == chunks) return std::nullopt;
  return {{Action::kSendGradients, chunk + 1, micro_batch}};
}

}  // namespace

PipelineSimulation::PipelineSimulation(std::vector<Member> members, PipelineSchedule schedule,
                                       const Network& network)
    : members_(std::move(members)), schedule_(std::move(schedule)), network_(network) {
  const int stages = static_cast<int>(members_.size());
  for (const Action& action : schedule_.actions[0]) {
    micro_batches_ = std::max(micro_batches_, action.micro_batch + 1);
  }
  for (const Member& member : members_) entries_.push_back({{&member.trace->before, nullptr, 0}});
  std::map<Action, double> arrivals;
  for (bool moves = true; std::exchange(moves, false);) {
    for (int stage = 0; stage < stages; ++stage) {
      while (Advance(stage, arrivals)) moves = true;
    }
  }
  for (int stage = 0; stage < stages; ++stage) {
    entries_[stage].push_back({&members_[stage].trace->after, nullptr, EndOf(stage)});
    seconds_ = std::max(seconds_, EndOf(stage));
  }
}

const TraceSegment& PipelineSimulation::StretchOf(int stage, Action action) const {
  const std::map<Action, TraceSegment>& played = members_[stage].trace->actions;
  const int stages = static_cast<int>(members_.size());
  const Action& last = played.rbegin()->first;
  action.chunk += last.chunk % stages - stage;
  action.micro_batch = action.micro_batch + 1 == micro_batches_
                           ? last.micro_batch
                           : std::min(action.micro_batch, last.micro_batch - 1);
  return played.at(action);
}

double PipelineSimulation::EndOf(int stage) const {
  return entries_[stage].back().begin + entries_[stage].back().segment->seconds;
}

double PipelineSimulation::TransferSeconds(int stage, const Entry& entry, int64_t bytes) const {
  const Action::Kind kind = entry.action->kind;
  const size_t stages = members_.size();
  const bool is_next = kind == Action::kSendOutputs || kind == Action::kReceiveGradients;
  return network_.Seconds(bytes, members_[stage].rank,
                          members_[(stage + (is_next ? 1 : stages - 1)) % stages].rank);
}

bool PipelineSimulation::Advance(int stage, std::map<Action, double>& arrivals) {
  const size_t done = entries_[stage].size() - 1;
  if (done == schedule_.actions[stage].size()) return false;
  const Action& action = schedule_.actions[stage][done];
  double begin = EndOf(stage);
  if (const std::optional<Action> source = SourceOf(action, schedule_.chunks)) {
    const auto arrival = arrivals.extract(*source);
    if (arrival.empty()) return false;
    begin = std::max(begin, arrival.mapped());
  }
  const Entry& entry = entries_[stage].emplace_back(&StretchOf(stage, action), &action, begin);
  if (action.kind != Action::kSendOutputs && action.kind != Action::kSendGradients) return true;
  double& arrival = arrivals[action] = EndOf(stage);
  for (const Interval& call : entry.segment->intervals) {
    if (call.kind == Kind::kCollective) arrival += TransferSeconds(stage, entry, call.bytes);
  }
  return true;
}

double PipelineSimulation::bubble() const {
  if (members_.size() == 1) return 0;
  double busy = 0;
  for (const std::vector<Entry>& own : entries_) {
    for (const Entry& entry : own) busy += entry.segment->seconds;
  }
  return 1 - busy / seconds_ / static_cast<double>(members_.size());
}

Memory PipelineSimulation::PeakOf(int stage) const {
  Memory now = members_[stage].trace->at_rest;
  Memory peak = now;
  for (const Entry& entry : entries_[stage]) {
    peak = std::ranges::max(peak, now + entry.segment->at_peak, {}, &Memory::total);
    now = now + entry.segment->at_end;
  }
  return peak;
}

TimeSpent PipelineSimulation::SpentBy(int stage) const {
  TimeSpent spent;
  for (const Entry& entry : entries_[stage]) {
    std::ranges::transform(spent.seconds, entry.segment->spent.seconds, spent.seconds.begin(),
                           std::plus());
  }
  return spent;
}

std::map<std::string, Traffic> PipelineSimulation::TrafficOf(int stage) const {
  std::map<std::string, Traffic> groups;
  for (const Entry& entry : entries_[stage]) {
    for (const Interval& interval : entry.segment->intervals) {
      if (interval.kind == Kind::kCompute) continue;
      Traffic& traffic = groups[interval.group->name];
      if (traffic.ranks == 0) {
        traffic.ranks = interval.group->size();
        traffic.hosts = network_.SpreadOf(interval.group->ranks).hosts;
      }
      if (interval.kind == Kind::kWait) {
        traffic.exposed_seconds += interval.seconds();
        continue;
      }
      ++traffic.calls;
      traffic.bytes += interval.bytes;
      traffic.seconds += IsTransfer(entry.action) ? TransferSeconds(stage, entry, interval.bytes)
                                                  : interval.seconds();
    }
  }
  return groups;
}

std::vector<Interval> PipelineSimulation::IntervalsOf(int stage, size_t most) const {
  std::vector<Interval> intervals;
  for (const Entry& entry : entries_[stage]) {
    const bool is_brief = entry.action != nullptr && intervals.size() > most;
    for (Interval interval : entry.segment->intervals) {
      if (is_brief && interval.depth > 0) break;
      if (entry.action != nullptr && interval.depth == 0) interval.name = entry.action->Describe();
      if (IsTransfer(entry.action) && interval.kind == Kind::kCollective) {
        interval.end = interval.begin + TransferSeconds(stage, entry, interval.bytes);
      }
      interval.begin += entry.begin;
      interval.end += entry.begin;
      intervals.push_back(std::move(interval));
    }
  }
  return intervals;
}

}  // namespace tessera
