#include "trainer/job/loop.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/arena.h"
#include "base/catching.h"
#include "base/heartbeat.h"
#include "parallel/agree.h"
#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "trainer/report/metrics.h"

namespace tessera {
namespace {

class Stopwatch {
 public:
  // The seconds since the last lap.
  double Lap() {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - before).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_ = Clock::now();
};

// The peak FLOP/s of all ranks together, if it is known.
std::optional<double> PeakFlops(const RunContext& context, const Job& job) {
  std::optional<double> each = job.settings().peak_flops_per_rank;
  if (!each && context.world.device().is_cuda() &&
      job.settings().engine.param_dtype == at::kBFloat16) {
    each = PeakBFloat16Flops(cuda::NameOf(context.world.device()));
  }
  return each ? std::optional(*each * context.world.size()) : each;
}

// Replaces each number by its maximum over the ranks, in one all-reduce.
void AllReduceMax(const Group& group, const std::vector<int64_t*>& numbers) {
  const at::Tensor packed = at::empty({std::ssize(numbers)}, at::kLong);
  auto* const values = packed.data_ptr<int64_t>();
  for (size_t i = 0; i < numbers.size(); ++i) values[i] = *numbers[i];
  group.AllReduce(packed, ReduceOp::kMax);
  for (size_t i = 0; i < numbers.size(); ++i) *numbers[i] = values[i];
}

class Loop {
 public:
  Loop(const RunContext& context, const Training& training)
      : context_(context),
        job_(training.job),
        hashes_(training.hashes),
        saver_(training.saver),
        record_(training.record),
        wants_timeline_(training.wants_timeline),
        add_timeline_(training.add_timeline),
        generate_(training.generate),
        tokens_trained_(training.tokens_trained),
        peak_flops_(PeakFlops(context, job_)),
        progress_(job_.last_step()) {}

  absl::StatusOr<StopRequest> Run() {
    // A GPU works on a step while the host reports the one before. `parallelism.checked` runs do
    // the same, to exercise that path.
    const bool reports_late = !context_.world.device().is_cpu() || job_.settings().world.checked;
    IsSignalled();
    while (GoesOn()) {
      Fail(Launch());
      const bool is_requested = job_.settings().checkpoint.IsDue(job_.steps_done());
      ReportAllBut(reports_late && !is_requested && !IsMilestone(job_.steps_done()) ? 1 : 0);
      if (!is_requested && !is_time_to_save_) continue;
      ReportAllBut(0);
      if (!GoesOn()) break;
      SyncRecord();
      Fail(saver_.StartSave(is_requested ? SaveKind::kRequested : SaveKind::kTimed));
      is_time_to_save_ = false;
    }
    ReportAllBut(0);
    Finish();
    TESSERA_RETURN_IF_ERROR(error_);
    return job_.steps_done() < job_.last_step() ? stop_ : StopRequest::kNone;
  }

 private:
  struct Launched {
    Job::Snapshot before;
    Job::Step step;
    Job::StateBytes state;
  };

  bool GoesOn() const {
    return job_.steps_done() < job_.last_step() && stop_ == StopRequest::kNone && error_.ok();
  }

  bool IsMilestone(int64_t step) const {
    const int64_t period = context_.config.config().validate_every_steps();
    return step == job_.last_step() || (period > 0 && step % period == 0);
  }

  // Records an error. All ranks have the same errors. The first decides the status code, and later
  // ones are appended to its message.
  void Fail(const absl::Status& status) {
    if (status.ok() || absl::StrContains(error_.message(), status.message())) return;
    error_ = error_.ok() ? status
                         : absl::Status(error_.code(),
                                        absl::StrCat(error_.message(), "\n", status.message()));
  }

  // Runs an action that reads data and runs the model, but updates no weight. It is retried if the
  // data files seemed to have changed but have the same content. A job of one rank has no peers to
  // stay in step with, so it catches an exception in order to save before rethrowing it.
  template <typename Action>
  auto Attempt(const Action& action) -> decltype(action()) {
    try {
      auto result = action();
      for (; absl::IsDataLoss(result.status()); result = action()) {
        TESSERA_RETURN_IF_ERROR(hashes_.Recheck(result.status()));
      }
      return result;
    } catch (const std::exception& error) {
      if (context_.world.size() > 1) throw;
      if (!thrown_) thrown_ = std::current_exception();
      return absl::InternalError(MessageOf(error));
    }
  }

  absl::Status Launch() {
    const cuda::NvtxRange range(absl::StrCat("step ", job_.steps_done() + 1));
    std::optional<Timeline> timeline;
    if (wants_timeline_(job_.steps_done() + 1)) timeline.emplace();
    Job::Snapshot before = job_.TakeSnapshot();
    absl::StatusOr<Job::Step> step = Attempt([this] { return job_.Backpropagate(); });
    if (thrown_) job_.RollBack(before);
    TESSERA_RETURN_IF_ERROR(step.status());
    launched_.push_back({std::move(before), *std::move(step), job_.MeasureState()});
    job_.Update();
    if (const std::string news = job_.graph().TakeMessage(); !news.empty())
      context_.console.Say(news);
    if (timeline) add_timeline_(job_.steps_done(), timeline->intervals());
    return absl::OkStatus();
  }

  void ReportAllBut(size_t newest) {
    for (; launched_.size() > newest; launched_.pop_front()) {
      const absl::StatusOr<Job::Result> result = job_.Read(launched_.front().step);
      if (result.ok()) {
        Report(launched_.front(), *result);
        continue;
      }
      // Neither this step nor a later one has updated a weight.
      job_.RollBack(launched_.front().before);
      has_diverged_ = true;
      launched_.clear();
      return Fail(result.status());
    }
  }

  // One all-reduce finds the maximum memory over the ranks, and whether any rank wants to stop or
  // save, has finished a save, or has seen the data change.
  void SyncMetrics(const Job::StateBytes& state, StepMetrics& metrics) {
    const at::Device device = context_.world.device();
    metrics.peak_rss_bytes = PeakRssBytes();
    metrics.peak_tensor_bytes = PeakTensorBytes(device);
    metrics.parameter_bytes = state.parameters;
    metrics.gradient_bytes = state.gradients;
    metrics.optimizer_bytes = state.optimizer;
    metrics.activation_bytes = state.activations;
    auto stop = static_cast<int64_t>(PendingStop(job_.settings().max_seconds));
    auto has_outcome = static_cast<int64_t>(saver_.has_outcome());
    auto is_time = static_cast<int64_t>(saver_.IsTimeToSave());
    auto has_changed = static_cast<int64_t>(hashes_.has_found_change());
    // The slowest rank is the one that has waited least for the others.
    const int ranks = context_.world.size();
    const std::chrono::nanoseconds before = std::exchange(waited_, TimeWaitedForPeers());
    int64_t most_waited = (waited_ - before) / std::chrono::microseconds(1);
    int64_t least_waited = -(most_waited * ranks + context_.world.rank());
    AllReduceMax(context_.world.Everyone(),
                 {&metrics.peak_rss_bytes, &metrics.peak_tensor_bytes, &metrics.parameter_bytes,
                  &metrics.gradient_bytes, &metrics.optimizer_bytes, &metrics.activation_bytes,
                  &stop, &has_outcome, &is_time, &has_changed, &most_waited, &least_waited});
    if (ranks > 1) {
      const int64_t lag = most_waited + least_waited / ranks;
      metrics.slowest = {static_cast<int>(-least_waited % ranks), 1e-6 * static_cast<double>(lag)};
    }
    if (device.is_cuda()) metrics.peak_device_bytes = metrics.peak_tensor_bytes;
    stop_ = static_cast<StopRequest>(stop);
    if (stop_ == StopRequest::kSignal) BeginLastSave();
    is_time_to_save_ = is_time != 0;
    if (has_outcome != 0) Fail(saver_.Wait());
    if (has_changed != 0) Fail(hashes_.Verify());
  }

  bool IsSignalled() {
    int64_t signalled = PendingStop(std::nullopt) == StopRequest::kSignal ? 1 : 0;
    AllReduceMax(context_.world.Everyone(), {&signalled});
    if (signalled == 0) return false;
    stop_ = StopRequest::kSignal;
    BeginLastSave();
    return true;
  }

  StepMetrics MetricsOf(const Launched& launched, const Job::Result& result) {
    const Job::Step& step = launched.step;
    StepMetrics metrics{
        .step = step.number,
        .skipped = step.skipped || result.is_spike,
        .loss = result.losses.primary ? std::optional(result.losses.total) : std::nullopt,
        .terms = result.losses.terms,
        .grad_norm = result.grad_norm,
        .learning_rate = step.learning_rate,
        .samples = step.positions.size(),
        .tokens = step.tokens,
        .tokens_seen = job_.TokensAt(step.positions.end),
        .epoch = job_.EpochsAt(step.positions.end)};
    SyncMetrics(launched.state, metrics);
    metrics.seconds = watch_.Lap();
    if (const std::optional<double> flops = job_.flops_per_token(); flops && peak_flops_) {
      metrics.mfu = *flops * static_cast<double>(step.tokens) / metrics.seconds / *peak_flops_;
    }
    return metrics;
  }

  void Report(const Launched& launched, const Job::Result& result) {
    const int64_t step = launched.step.number;
    if (launched.step.skipped || result.is_spike) {
      context_.console.Say(absl::StrCat("Skipped step ", step, result.is_spike ? ", a spike" : "",
                                        ", where the loss is ", result.losses.total,
                                        " and the gradient norm is ", result.grad_norm, "."));
    } else if (result.losses.primary) {
      finite_batch_ = launched.step.positions;
      saver_.Confirm(step - 1, result.losses.total);
    }
    StepMetrics metrics = MetricsOf(launched, result);
    tokens_trained_ += metrics.tokens;
    if (const std::chrono::duration<double> timeout = job_.settings().world.timeout;
        metrics.slowest && metrics.slowest->seconds > std::max(1.0, timeout.count() / 10)) {
      context_.console.Say(absl::StrFormat("In step %d, other ranks waited %.1f s for rank %d.",
                                           step, metrics.slowest->seconds, metrics.slowest->rank));
    }
    const bool validates = IsMilestone(step) && (!job_.validation().empty() || generate_);
    if (validates && step == job_.last_step()) {
      Record([&](RunRecord& record) { return record.Add(metrics); });
      Save();
      if (Validate(metrics))
        Record([&](RunRecord& record) { return record.AddValidation(metrics); });
    } else {
      if (validates) Validate(metrics);
      Record([&](RunRecord& record) { return record.Add(metrics); });
    }
    if (validates) RecordPictures(step);
    if (metrics.validation_loss && error_.ok()) {
      SyncRecord();
      Fail(saver_.KeepIfBest(*metrics.validation_loss));
      watch_.Lap();
    }
    const Group everyone = context_.world.Everyone();
    for (const StepCallback& callback : context_.registry.step_callbacks()) {
      const LongWait its_own_business;
      Fail(Agree(everyone, Catching([&] { return callback(metrics, everyone); })));
    }
    context_.console.Progress(progress_.Next(metrics),
                              /*keep=*/IsMilestone(step) || stop_ != StopRequest::kNone);
    for (const std::string& line : DescribeScores(metrics.scores))
      context_.console.Say("  " + line);
    for (const auto& [prompt, text] : metrics.generations) {
      context_.console.Say(absl::StrCat("  ", prompt, " -> ", text));
    }
  }

  // Returns whether it has added anything to `metrics`. A stop signal cuts validation short, as a
  // scheduler's warning leaves no time for it.
  bool Validate(StepMetrics& metrics) {
    if (!error_.ok() || (!job_.validation().empty() && !AddLosses(metrics))) return false;
    if (!generate_ || IsSignalled()) return true;
    // Text that cannot be shown is no reason to stop a run.
    const std::shared_ptr<void> averaged = job_.UseAverage();
    const absl::StatusOr<Generations> generations = generate_();
    watch_.Lap();
    if (!generations.ok()) {
      context_.console.Say(absl::StrCat("Nothing was generated. ", generations.status().message()));
    }
    metrics.generations = generations.value_or(Generations());
    return true;
  }

  bool AddLosses(StepMetrics& metrics) {
    absl::StatusOr<Validation::Result> result =
        Attempt([this] { return job_.Validate([this] { return IsSignalled(); }); });
    watch_.Lap();
    if (absl::IsCancelled(result.status())) {
      context_.console.Say(
          "A signal cut validation short. The command eval validates a checkpoint.");
      return false;
    }
    has_diverged_ |= absl::IsAborted(result.status());
    Fail(result.status());
    if (!result.ok()) return false;
    metrics.validation_loss = result->losses.primary;
    metrics.validation_terms = result->losses.terms;
    metrics.scores = result->scores;
    pictures_ = std::move(result->losses.pictures);
    return true;
  }

  void Record(const std::function<absl::Status(RunRecord&)>& write) {
    Fail(Agree(context_.world.Everyone(),
               record_ ? Catching([&] { return write(*record_); }) : absl::OkStatus()));
  }

  void RecordPictures(int64_t step) {
    Record([&, pictures = std::exchange(pictures_, {})](RunRecord& record) {
      absl::Status written = record.AddPictures(step, pictures);
      if (!absl::IsAlreadyExists(written)) return written;
      context_.console.Say(absl::StrCat("A picture is missing. ", written.message()));
      return absl::OkStatus();
    });
  }

  // Flushes the metrics to disk. Otherwise a crash of the host could leave a checkpoint without the
  // metrics that lead up to it.
  void SyncRecord() const {
    if (record_ && job_.settings().checkpoint.enabled) record_->Sync();
  }

  // A save that has failed in the background does not keep this one from being tried.
  void Save() {
    Fail(saver_.Wait());
    SyncRecord();
    Fail(saver_.Save());
  }

  // Checks that the last update did not break the weights, which no later step will show. It reruns
  // a batch that was finite before the update, which tells broken weights from a sample that
  // overflows. Backward runs too, as weights that overflow a norm can still produce a harmless
  // loss.
  void JudgeLastUpdate() {
    if (!finite_batch_) return Fail(has_diverged_ ? saver_.DoubtResumed() : absl::OkStatus());
    if (!saver_.has_unconfirmed()) return;
    const absl::StatusOr<Job::Result> probed = job_.Probe(*finite_batch_);
    if (!probed.ok()) return;
    const double loss = probed->losses.total;
    const bool is_finite = std::isfinite(loss) && std::isfinite(probed->grad_norm);
    if (is_finite && !has_diverged_) {
      saver_.Confirm(job_.steps_done(), loss);
    } else if (!is_finite || saver_.IsExplosion(loss)) {
      const int64_t step = job_.steps_done() - job_.skipped_in_a_row();
      Fail(absl::AbortedError(
          absl::StrCat("The weights after step ", step,
                       " are broken: samples that they were trained on now give "
                       "the loss ",
                       loss, " and the gradient norm ", probed->grad_norm,
                       ". A restart goes back to the checkpoint before, if there is one.")));
      Fail(saver_.SetAsideFrom(step));
    }
  }

  void Finish() {
    if (!thrown_) {
      Save();
      return JudgeLastUpdate();
    }
    std::ignore =
        Catching([this] { return saver_.Wait().ok() ? saver_.Save() : absl::OkStatus(); });
    std::rethrow_exception(thrown_);
  }

  RunContext context_;
  Job& job_;
  DataHashes& hashes_;
  Saver& saver_;
  std::optional<RunRecord>& record_;
  decltype(Training::wants_timeline) wants_timeline_;
  decltype(Training::add_timeline) add_timeline_;
  decltype(Training::generate) generate_;
  int64_t& tokens_trained_;
  std::optional<double> peak_flops_;
  ProgressLine progress_;
  Stopwatch watch_;
  std::chrono::nanoseconds waited_ = TimeWaitedForPeers();  // As of the last step's metrics.
  std::deque<Launched> launched_;                           // The steps that are not reported yet.
  Pictures pictures_;  // From a validation that is not recorded yet.

  std::optional<Range> finite_batch_;  // The samples of the latest step that was not skipped.
  bool has_diverged_ = false;
  bool is_time_to_save_ = false;
  StopRequest stop_ = StopRequest::kNone;
  absl::Status error_;
  std::exception_ptr thrown_;
};

}  // namespace

absl::StatusOr<StopRequest> RunSteps(const RunContext& context, const Training& training) {
  return Loop(context, training).Run();
}

}  // namespace tessera
