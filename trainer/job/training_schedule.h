// How long a run is, and the batch size and learning rate of each of its steps. A config gives the
// lengths in steps, tokens, epochs or shares, which are resolved here once the data is known.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/optimizer/schedule.h"

namespace tessera {

inline constexpr int64_t kMaxSteps = 1'000'000'000;

// How far a run has come. Tokens count in whole samples, with their padding.
struct Progress {
  int64_t steps = 0;
  int64_t tokens = 0;
};

class TrainingSchedule {
 public:
  enum class Unit : uint8_t { kSteps, kTokens, kEpochs, kShare };

  struct Length {
    Unit unit = Unit::kSteps;
    double value = 0;
  };

  struct Ramp {
    int64_t start_size = 1;
    int64_t increment = 1;
    Length length;
  };

  struct Options {
    static absl::StatusOr<Options> From(const config::Config& config);

    Length run;
    int64_t batch_size = 1;
    std::optional<Ramp> ramp;
    Schedule rate;  // Without its times, which the following give.
    Length warmup;
    std::optional<Length> decay;
    std::optional<Length> end;
    int64_t start_step = 0;
  };

  // The data, and where the run stands when the job starts.
  struct Position {
    int64_t tokens_per_sample = 1;
    int64_t epoch_samples = 1;
    int64_t samples_taken = 0;  // From the current data.
    Progress phase_start;
    Progress now;
  };

  static absl::StatusOr<TrainingSchedule> Create(const Options& options, const Position& position);

  int64_t last_step() const { return last_.steps; }
  int64_t last_tokens() const { return last_.tokens; }
  int64_t BatchSizeAt(Progress before_step) const;
  double RateAt(Progress after_step) const;

 private:
  int64_t Increments() const;
  // The end of the first step from `from` on that reaches `goal`, in steps or tokens.
  Progress Advance(Progress from, Unit unit, int64_t goal) const;
  // The rate's time after `step`.
  int64_t TimeAfter(int64_t step) const;
  absl::Status FindLastStep();
  void PlaceRate();

  Options options_;
  Position position_;
  Progress last_;
  Unit clock_ = Unit::kSteps;
  int64_t start_ = 0;  // The time from which the rate's schedule counts.
};

}  // namespace tessera
