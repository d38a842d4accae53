#include "trainer/job/training_schedule.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "absl/numeric/int128.h"
#include "parallel/bounds.h"
#include "parallel/range.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Unit = TrainingSchedule::Unit;
using Length = TrainingSchedule::Length;

constexpr double kMaxTokensSeen = 1e18;

struct GivenLength {
  std::string_view field;
  bool is_set;
  Unit unit;
  double value;
};

GivenLength Steps(std::string_view field, bool is_set, int64_t value) {
  return {field, is_set, Unit::kSteps, static_cast<double>(value)};
}

// Returns the one of `choices` that is set, if any is.
absl::StatusOr<std::optional<Length>> LengthAmong(std::initializer_list<GivenLength> choices,
                                                  bool may_be_zero = false) {
  for (const auto& [field, is_set, unit, value] : choices) {
    if (!is_set) continue;
    if (unit == Unit::kSteps) {
      const auto steps = static_cast<int64_t>(std::clamp(value, -kMaxTokensSeen, kMaxTokensSeen));
      TESSERA_RETURN_IF_ERROR(CheckBounds({{field, steps, may_be_zero ? 0 : 1, kMaxSteps}}));
    }
    TESSERA_RETURN_IF_ERROR((may_be_zero ? CheckNotNegative : CheckAboveZero)({{field, value}}));
    const double most = unit == Unit::kShare ? 1 : kMaxTokensSeen;
    if (value > most && unit != Unit::kEpochs) {
      return BadInput(field, " is ", value, ", but must be at most ", most, ".");
    }
    return Length{unit, value};
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<TrainingSchedule::Ramp>> RampFrom(const config::Data& data) {
  const config::BatchRamp& ramp = data.batch_ramp();
  if (ramp.ByteSizeLong() == 0) return std::nullopt;
  TESSERA_ASSIGN_OR_RETURN(
      const std::optional<Length> length,
      LengthAmong({Steps("batch_ramp.steps", ramp.has_steps(), ramp.steps()),
                   {"batch_ramp.tokens", ramp.has_tokens(), Unit::kTokens, ramp.tokens()}}));
  if (!length || !ramp.has_start_size()) {
    return BadInput("data.batch_ramp needs a start_size, and its length in steps or tokens.");
  }
  const int64_t increment = ramp.has_increment() ? ramp.increment() : ramp.start_size();
  TESSERA_RETURN_IF_ERROR(
      CheckBounds({{"batch_ramp.start_size", ramp.start_size(), 1, data.global_batch_size()},
                   {"batch_ramp.increment", increment, 1, data.global_batch_size()}}));
  return TrainingSchedule::Ramp{ramp.start_size(), increment, *length};
}

absl::Status CheckDecay(const config::Optimizer& optimizer) {
  const config::Schedule& schedule = optimizer.schedule();
  const double last = schedule.final_learning_rate();
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({{"schedule.final_learning_rate", last}}));
  const bool is_constant = schedule.decay() == config::Schedule::CONSTANT;
  if (last > optimizer.learning_rate() && !is_constant) {
    return BadInput("schedule.final_learning_rate is ", last,
                    ", but a decay cannot end above optimizer.learning_rate (",
                    optimizer.learning_rate(), ").");
  }
  if (last != 0 && is_constant) {
    return BadInput(
        "schedule.final_learning_rate is ", last,
        ", but the rate is constant. Set schedule.decay to LINEAR or COSINE, or that rate to 0.");
  }
  if ((is_constant || schedule.decay() == config::Schedule::INVERSE_SQRT) &&
      (schedule.decay_length_case() != config::Schedule::DECAY_LENGTH_NOT_SET ||
       schedule.end_case() != config::Schedule::END_NOT_SET)) {
    return BadInput("schedule.decay is ", config::Schedule::Decay_Name(schedule.decay()),
                    ", which has no length and no end. Set it to LINEAR, COSINE or SQRT.");
  }
  return absl::OkStatus();
}

int64_t Whole(double value) {
  return static_cast<int64_t>(std::ceil(std::min(value, kMaxTokensSeen)));
}

int64_t TimeOf(Progress progress, Unit unit) {
  return unit == Unit::kTokens ? progress.tokens : progress.steps;
}

}  // namespace

absl::StatusOr<TrainingSchedule::Options> TrainingSchedule::Options::From(
    const config::Config& config) {
  const config::Schedule& given = config.optimizer().schedule();
  TESSERA_RETURN_IF_ERROR(CheckDecay(config.optimizer()));
  TESSERA_RETURN_IF_ERROR(CheckBounds({{"schedule.start_step", given.start_step(), 0, kMaxSteps}}));
  Options options{
      .batch_size = config.data().global_batch_size(),
      .rate = {.peak = config.optimizer().learning_rate(),
               .decay = static_cast<Schedule::Decay>(given.decay() - config::Schedule::CONSTANT)},
      .start_step = given.start_step()};
  if (given.has_final_learning_rate()) options.rate.last = given.final_learning_rate();
  TESSERA_ASSIGN_OR_RETURN(options.ramp, RampFrom(config.data()));
  TESSERA_ASSIGN_OR_RETURN(
      const std::optional<Length> run,
      LengthAmong({{"epochs", config.has_epochs(), Unit::kEpochs, config.epochs()},
                   {"tokens", config.has_tokens(), Unit::kTokens, config.tokens()},
                   Steps("steps", true, config.steps())}));
  options.run = run.value();
  TESSERA_ASSIGN_OR_RETURN(const std::optional<Length> warmup,
                           LengthAmong({{"schedule.warmup_tokens", given.has_warmup_tokens(),
                                         Unit::kTokens, given.warmup_tokens()},
                                        {"schedule.warmup_share", given.has_warmup_share(),
                                         Unit::kShare, given.warmup_share()},
                                        Steps("schedule.warmup_steps", true, given.warmup_steps())},
                                       /*may_be_zero=*/true));
  options.warmup = warmup.value();
  TESSERA_ASSIGN_OR_RETURN(
      options.decay,
      LengthAmong(
          {Steps("schedule.decay_steps", given.has_decay_steps(), given.decay_steps()),
           {"schedule.decay_tokens", given.has_decay_tokens(), Unit::kTokens, given.decay_tokens()},
           {"schedule.decay_share", given.has_decay_share(), Unit::kShare, given.decay_share()}}));
  TESSERA_ASSIGN_OR_RETURN(
      options.end, LengthAmong({Steps("schedule.end_step", given.has_end_step(), given.end_step()),
                                {"schedule.end_tokens", given.has_end_tokens(), Unit::kTokens,
                                 given.end_tokens()}}));
  return options;
}

absl::StatusOr<TrainingSchedule> TrainingSchedule::Create(const Options& options,
                                                          const Position& position) {
  TrainingSchedule schedule;
  schedule.options_ = options;
  schedule.position_ = position;
  TESSERA_RETURN_IF_ERROR(schedule.FindLastStep());
  schedule.PlaceRate();
  return schedule;
}

int64_t TrainingSchedule::Increments() const {
  const Ramp& ramp = options_.ramp.value();
  return CeilDiv(options_.batch_size - ramp.start_size, ramp.increment);
}

int64_t TrainingSchedule::BatchSizeAt(Progress before_step) const {
  if (!options_.ramp) return options_.batch_size;
  const auto& [start_size, increment, length] = *options_.ramp;
  const int64_t end = Whole(length.value);
  const absl::int128 time = std::min(TimeOf(before_step, length.unit), end);
  return std::min(options_.batch_size,
                  start_size + increment * static_cast<int64_t>(time * Increments() / end));
}

double TrainingSchedule::RateAt(Progress after_step) const {
  return options_.rate.RateAt(TimeOf(after_step, clock_) - start_);
}

// Takes all the steps of one batch size at once.
Progress TrainingSchedule::Advance(Progress from, Unit unit, int64_t goal) const {
  while (TimeOf(from, unit) < goal) {
    const int64_t size = BatchSizeAt(from);
    const Progress step{1, size * position_.tokens_per_sample};
    int64_t steps = CeilDiv(goal - TimeOf(from, unit), TimeOf(step, unit));
    if (size < options_.batch_size) {
      const auto& [start_size, increment, length] = options_.ramp.value();
      const absl::int128 next = (size - start_size) / increment + 1;
      const auto grows =
          static_cast<int64_t>((next * Whole(length.value) + Increments() - 1) / Increments());
      steps =
          std::min(steps, CeilDiv(grows - TimeOf(from, length.unit), TimeOf(step, length.unit)));
    }
    const absl::int128 tokens = from.tokens + absl::int128(steps) * step.tokens;
    from = {from.steps + steps,
            static_cast<int64_t>(std::min<absl::int128>(tokens, 2 * Whole(kMaxTokensSeen)))};
  }
  return from;
}

// The tokens of a step in the past are exact unless the batch has changed since.
int64_t TrainingSchedule::TimeAfter(int64_t step) const {
  if (clock_ == Unit::kSteps) return step;
  const auto tokens_from = [&](Progress from) { return Advance(from, Unit::kSteps, step).tokens; };
  const Progress& now = position_.now;
  const Progress& phase = position_.phase_start;
  if (step >= now.steps) return tokens_from(now);
  return step >= phase.steps ? std::min(tokens_from(phase), now.tokens)
                             : std::min(tokens_from({}), phase.tokens);
}

absl::Status TrainingSchedule::FindLastStep() {
  const auto [unit, value] = options_.run;
  const Progress& now = position_.now;
  if (unit == Unit::kSteps && Whole(value) < now.steps) {
    return BadInput("steps is ", Whole(value), ", but the run has taken ", now.steps, " already.");
  }
  double goal = value;
  if (unit == Unit::kEpochs) {
    const double left = value * static_cast<double>(position_.epoch_samples) -
                        static_cast<double>(position_.samples_taken);
    goal = static_cast<double>(now.tokens) +
           std::ceil(std::max(left, 0.0)) * static_cast<double>(position_.tokens_per_sample);
  }
  last_ = Advance(now, unit == Unit::kSteps ? unit : Unit::kTokens, Whole(goal));
  if (last_.steps <= kMaxSteps) return absl::OkStatus();
  return BadInput(unit == Unit::kEpochs ? "epochs" : "tokens", " is ", value,
                  ", which takes more than ", kMaxSteps, " steps.");
}

void TrainingSchedule::PlaceRate() {
  const Length end = options_.end.value_or(Length{Unit::kSteps, static_cast<double>(last_.steps)});
  const Length decay = options_.decay.value_or(Length{Unit::kShare, 1});
  for (const Length& length : {options_.run, options_.warmup, decay, end}) {
    if (length.unit == Unit::kTokens) clock_ = Unit::kTokens;
  }
  Schedule& rate = options_.rate;
  start_ = TimeAfter(options_.start_step);
  const auto since_start = [&](int64_t step) { return TimeAfter(step) - start_; };
  const int64_t end_step = end.unit == Unit::kSteps
                               ? Whole(end.value)
                               : Advance(position_.now, Unit::kTokens, Whole(end.value)).steps;
  rate.end = end.unit == Unit::kSteps ? since_start(end_step) : Whole(end.value) - start_;
  const auto duration = [&](const Length& length) -> int64_t {
    return length.unit == Unit::kShare ? std::llround(length.value * static_cast<double>(rate.end))
                                       : Whole(length.value);
  };
  rate.warmup = options_.warmup.unit == Unit::kSteps
                    ? since_start(options_.start_step + duration(options_.warmup))
                    : duration(options_.warmup);
  rate.stable_until = decay.unit == Unit::kSteps
                          ? since_start(std::max<int64_t>(0, end_step - duration(decay)))
                          : rate.end - duration(decay);
  rate.first_step = std::max<int64_t>(1, since_start(options_.start_step + 1));
  rate.last_step = TimeOf({1, options_.batch_size * position_.tokens_per_sample}, clock_);
}

}  // namespace tessera
