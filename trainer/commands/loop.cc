#include "trainer/commands/loop.h"

#include <ATen/ATen.h>

#include <chrono>
#include <deque>
#include <optional>
#include <utility>

#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "trainer/base/arena.h"
#include "trainer/report/metrics.h"
#include "trainer/report/peak_flops.h"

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

// What all ranks together could compute in a second, if that is known.
std::optional<double> PeakFlops(const Invocation& call, const Job& job) {
  std::optional<double> each = job.settings().peak_flops_per_rank;
  if (!each && call.world.device().is_cuda() &&
      job.settings().engine.param_dtype == at::kBFloat16) {
    each = PeakBFloat16Flops(cuda::NameOf(call.world.device()));
  }
  return each ? std::optional(*each * call.world.size()) : each;
}

// Replaces each number by the largest that any rank has, in one collective.
void KeepLargest(const Group& group, const std::vector<int64_t*>& numbers) {
  const at::Tensor packed = at::empty({std::ssize(numbers)}, at::kLong);
  auto* const values = packed.data_ptr<int64_t>();
  for (size_t i = 0; i < numbers.size(); ++i) values[i] = *numbers[i];
  group.AllReduce(packed, ReduceOp::kMax);
  for (size_t i = 0; i < numbers.size(); ++i) *numbers[i] = values[i];
}

class Loop {
 public:
  Loop(const Invocation& call, Job& job, Recorder& recorder, RunReport& report)
      : call_(call),
        job_(job),
        recorder_(recorder),
        report_(report),
        peak_flops_(PeakFlops(call, job)),
        progress_(job.last_step()) {}

  absl::Status Run() {
    // A GPU works on a step while the host reports the one before. Checked runs do as a GPU does.
    const bool reports_late = !call_.world.device().is_cpu() || job_.settings().world.checked;
    const CheckpointSettings& checkpoint = job_.settings().checkpoint;
    while (GoesOn()) {
      if (absl::Status launched = Launch(); !launched.ok()) {
        TESSERA_RETURN_IF_ERROR(ReportAllBut(0));
        return launched;
      }
      const bool saves = checkpoint.IsDue(job_.steps_done());
      TESSERA_RETURN_IF_ERROR(
          ReportAllBut(reports_late && !saves && !IsMilestone(job_.steps_done()) ? 1 : 0));
      if (saves && GoesOn()) TESSERA_RETURN_IF_ERROR(recorder_.Save(checkpoint.background));
    }
    return ReportAllBut(0);
  }

  bool only_validation_failed() const { return only_validation_failed_; }

  StopRequest stop() const {
    return job_.steps_done() < job_.last_step() ? stop_ : StopRequest::kNone;
  }

 private:
  struct Launched {
    Job::Step step;
    Job::StateBytes state;
  };

  bool GoesOn() const {
    return job_.steps_done() < job_.last_step() && stop_ == StopRequest::kNone;
  }

  bool IsMilestone(int64_t step) const {
    const int64_t period = call_.config.config().validate_every_steps();
    return step == job_.last_step() || (period > 0 && step % period == 0);
  }

  absl::Status Launch() {
    const cuda::NvtxRange range(absl::StrCat("step ", job_.steps_done() + 1));
    std::optional<Timeline> timeline;
    if (report_.Wants(job_.steps_done() + 1)) timeline.emplace();
    TESSERA_ASSIGN_OR_RETURN(Job::Step step, job_.Backpropagate());
    launched_.push_back({std::move(step), job_.MeasureState()});
    job_.Update();
    if (timeline) report_.Add(job_.steps_done(), timeline->intervals());
    return absl::OkStatus();
  }

  absl::Status ReportAllBut(size_t newest) {
    for (; launched_.size() > newest; launched_.pop_front()) {
      TESSERA_RETURN_IF_ERROR(Report(launched_.front()));
    }
    return absl::OkStatus();
  }

  // One collective finds the largest rank's memory, and whether any is asked to stop or has seen a
  // save end.
  absl::Status Confer(const Job::StateBytes& state, StepMetrics& metrics) {
    const at::Device device = call_.world.device();
    metrics.peak_rss_bytes = PeakRssBytes();
    metrics.peak_tensor_bytes = PeakTensorBytes(device);
    metrics.parameter_bytes = state.parameters;
    metrics.gradient_bytes = state.gradients;
    metrics.optimizer_bytes = state.optimizer;
    metrics.activation_bytes = state.activations;
    auto stop = static_cast<int64_t>(PendingStop(job_.settings().max_seconds));
    int64_t has_outcome = recorder_.has_outcome() ? 1 : 0;
    KeepLargest(call_.world.Everyone(),
                {&metrics.peak_rss_bytes, &metrics.peak_tensor_bytes, &metrics.parameter_bytes,
                 &metrics.gradient_bytes, &metrics.optimizer_bytes, &metrics.activation_bytes,
                 &stop, &has_outcome});
    if (device.is_cuda()) metrics.peak_device_bytes = metrics.peak_tensor_bytes;
    stop_ = static_cast<StopRequest>(stop);
    return has_outcome != 0 ? recorder_.Wait() : absl::OkStatus();
  }

  // A warning from a scheduler leaves no time to validate.
  bool IsSignalled() {
    int64_t signalled = PendingStop(std::nullopt) == StopRequest::kSignal ? 1 : 0;
    KeepLargest(call_.world.Everyone(), {&signalled});
    if (signalled == 0) return false;
    stop_ = StopRequest::kSignal;
    return true;
  }

  absl::Status Report(const Launched& launched) {
    TESSERA_ASSIGN_OR_RETURN(const Job::Result result, job_.Read(launched.step));
    const auto& [step, samples_seen, readings, skipped] = launched.step;
    if (skipped) {
      call_.console.Say(absl::StrCat("Skipped step ", step, ", where the loss is ",
                                     result.losses.total, " and the gradient norm is ",
                                     result.grad_norm, "."));
    }
    StepMetrics metrics{
        .step = step,
        .skipped = skipped,
        .loss = result.losses.total,
        .terms = result.losses.terms,
        .grad_norm = result.grad_norm,
        .learning_rate = job_.settings().schedule.RateAt(step),
        .samples = job_.settings().batch.global_size,
        .tokens = job_.tokens_per_step(),
        .tokens_seen = samples_seen * job_.source().tokens_per_sample(),
        .epoch = static_cast<double>(samples_seen) / static_cast<double>(job_.source().size())};
    TESSERA_RETURN_IF_ERROR(Confer(launched.state, metrics));
    metrics.seconds = watch_.Lap();
    if (const std::optional<double> flops = job_.FlopsPerStep(); flops && peak_flops_) {
      metrics.mfu = *flops / metrics.seconds / *peak_flops_;
    }
    absl::Status validated;
    Pictures pictures;
    if (IsMilestone(step) && job_.validation() != nullptr) {
      const absl::StatusOr<Losses> losses = job_.Validate([this] { return IsSignalled(); });
      if (losses.ok()) {
        metrics.validation_loss = losses->total;
        metrics.validation_terms = losses->terms;
        pictures = losses->pictures;
      } else if (absl::IsCancelled(losses.status())) {
        call_.console.Say(
            "A signal cut validation short. The command eval validates a checkpoint.");
      } else {
        validated = losses.status();
      }
      watch_.Lap();
    }
    TESSERA_RETURN_IF_ERROR(recorder_.Add(metrics, pictures));
    call_.console.Progress(progress_.Next(metrics),
                           /*keep=*/IsMilestone(step) || stop_ != StopRequest::kNone);
    only_validation_failed_ = !validated.ok();
    return validated;
  }

  Invocation call_;
  Job& job_;
  Recorder& recorder_;
  RunReport& report_;
  std::optional<double> peak_flops_;
  ProgressLine progress_;
  Stopwatch watch_;
  std::deque<Launched> launched_;  // Those that are not reported yet.
  StopRequest stop_ = StopRequest::kNone;
  bool only_validation_failed_ = false;
};

}  // namespace

absl::StatusOr<StopRequest> RunSteps(const Invocation& call, Job& job, Recorder& recorder,
                                     RunReport& report) {
  Loop loop(call, job, recorder, report);
  const absl::Status ran = loop.Run();
  // These leave the weights and the metrics as good as they were. No other error is sure to.
  const absl::Status saved =
      ran.ok() || absl::IsInvalidArgument(ran) || loop.only_validation_failed()
          ? recorder.Save(/*background=*/false)
          : recorder.Wait();
  if (!ran.ok() && !saved.ok() && ran != saved) {
    return absl::Status(ran.code(), absl::StrCat(ran.message(), "\n", saved.message()));
  }
  TESSERA_RETURN_IF_ERROR(ran);
  TESSERA_RETURN_IF_ERROR(saved);
  return loop.stop();
}

}  // namespace tessera
