// What one thread spends its time on: named stretches of work, collectives, and waits for them.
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
  int depth = 0;  // The spans around it.

  // Of a collective, and of the wait for it.
  std::shared_ptr<const Membership> group;
  int64_t bytes = 0;
  at::ScalarType dtype = at::kByte;
};

// While one lives, it records the calling thread. Of nested ones only the innermost does.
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

// A stretch of work. Even without a timeline, a call that fails in it names it.
class Span {
 public:
  explicit Span(const std::string& name);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

  // The calling thread's open ones, such as "forward 0.0 > lm_head".
  static const std::string& Path();

 private:
  size_t outer_length_;
  std::shared_ptr<Timeline::Log> log_;
  size_t index_ = 0;
};

// How a Group puts a call on the timeline, if there is one.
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
