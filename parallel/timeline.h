// A profiler for one thread. It records named spans of work, collectives, and the waits for those
// collectives.
//
//   const Timeline timeline;
//   {
//     const Span span("forward");
//     group.AllReduce(x);
//   }
//   timeline.intervals();  // "forward", "all-reduce", and the wait for it.
//
// The times are the host's. On a GPU they show when work was launched, and not when it ran.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "parallel/backend.h"

namespace tessera {

struct Interval {
  enum class Kind : uint8_t { kCompute, kCollective, kWait };

  double seconds() const { return end - begin; }

  Kind kind = Kind::kCompute;
  std::string name;
  double begin = 0;
  double end = 0;
  int depth = 0;  // The number of enclosing spans.

  // These are set only for a collective and for the wait for it.
  std::shared_ptr<const Membership> group;
  int64_t bytes = 0;
  at::ScalarType dtype = at::kByte;
};

// Records the thread that constructed it, until it is destroyed. If timelines are nested, only the
// innermost records.
class Timeline {
 public:
  struct Log;

  explicit Timeline(std::function<double()> clock = WallSeconds);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  static bool IsRecording();

  // In the order in which the thread began them.
  const std::vector<Interval>& intervals() const;

 private:
  std::shared_ptr<Log> log_;
  std::shared_ptr<Log> outer_;
};

// Names a scope of work. Even without a Timeline, the error of a collective that fails in the scope
// includes the name.
class Span {
 public:
  explicit Span(const std::string& name);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

  // Returns the calling thread's open spans, outermost first, such as "forward 0.0 > lm_head".
  static const std::string& Path();

 private:
  size_t outer_length_;
  std::shared_ptr<Timeline::Log> log_;
  size_t index_ = 0;
};

// Used by Group to record a call, and the wait for it, on the thread's Timeline if there is one.
class TimedCall {
 public:
  TimedCall(Call& call, std::shared_ptr<const Membership> group);

  void Wait(const std::function<void()>& wait) const;

 private:
  std::shared_ptr<Timeline::Log> log_;
  size_t index_ = 0;
  std::shared_ptr<Call::Times> times_;
};

}  // namespace tessera
