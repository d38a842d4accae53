#include "parallel/timeline.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

namespace tessera {

struct Timeline::Log {
  size_t Begin(Interval interval) {
    interval.begin = interval.end = clock();
    interval.depth = depth;
    intervals.push_back(std::move(interval));
    return intervals.size() - 1;
  }

  std::function<double()> clock;
  std::vector<Interval> intervals;
  int depth = 0;
};

namespace {

thread_local std::shared_ptr<Timeline::Log> current;
thread_local std::string path;

const char* NameOf(const Call& call) {
  if (call.kind == Call::Kind::kExchange && call.sends.empty() != call.receives.empty()) {
    return call.sends.empty() ? "receive" : "send";
  }
  return std::array{"all-reduce", "all-gather", "reduce-scatter", "all-to-all",
                    "broadcast",  "exchange",   "barrier"}[static_cast<size_t>(call.kind)];
}

}  // namespace

Timeline::Timeline(std::function<double()> clock)
    : log_(std::make_shared<Log>(std::move(clock))), outer_(std::exchange(current, log_)) {}

// A span or a call may outlive the timeline and whatever its clock refers to, so the log goes back
// to the wall clock.
Timeline::~Timeline() {
  log_->clock = WallSeconds;
  current = std::move(outer_);
}

bool Timeline::IsRecording() { return current != nullptr; }

const std::vector<Interval>& Timeline::intervals() const { return log_->intervals; }

const std::string& Span::Path() { return path; }

Span::Span(const std::string& name) : outer_length_(path.size()), log_(current) {
  path.append(path.empty() ? "" : " > ").append(name);
  if (!log_) return;
  index_ = log_->Begin({.name = name});
  ++log_->depth;
}

Span::~Span() {
  path.resize(std::min(outer_length_, path.size()));
  if (!log_) return;
  log_->intervals[index_].end = log_->clock();
  --log_->depth;
}

TimedCall::TimedCall(Call& call, std::shared_ptr<const Membership> group) : log_(current) {
  if (!log_) return;
  std::optional<at::ScalarType> dtype;
  call.ForEachTensor([&](const at::Tensor& x, bool) { dtype = dtype.value_or(x.scalar_type()); });
  index_ = log_->Begin({.kind = Interval::Kind::kCollective,
                        .name = NameOf(call),
                        .group = std::move(group),
                        .bytes = call.bytes(),
                        .dtype = dtype.value_or(at::kByte)});
  times_ = call.times = std::make_shared<Call::Times>();
}

void TimedCall::Wait(const std::function<void()>& wait) const {
  if (!log_) return wait();
  Interval waiting = log_->intervals[index_];
  waiting.kind = Interval::Kind::kWait;
  const size_t index = log_->Begin(std::move(waiting));
  wait();
  Interval& call = log_->intervals[index_];
  call.end = log_->intervals[index].end = log_->clock();
  if (times_->end == 0) return;
  call.begin = times_->begin;
  call.end = times_->end;
}

}  // namespace tessera
