#include "trainer/commands/train.h"

#include <ATen/ATen.h>
#include <absl/strings/str_format.h>

#include <chrono>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "trainer/agree.h"
#include "trainer/report/format.h"
#include "trainer/report/metrics.h"
#include "trainer/report/out_folder.h"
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

absl::StatusOr<std::string> ChooseOutFolder(const Invocation& call) {
  if (call.line.out) return *call.line.out;
  const absl::StatusOr<std::string> folder =
      call.world.rank() == 0 ? NewOutFolder() : std::string();
  TESSERA_RETURN_IF_ERROR(Agree(call.world.Everyone(), folder.status()));
  return BroadcastText(call.world.Everyone(), *folder, 0);
}

// What all ranks together could compute in a second, if that is known.
std::optional<double> PeakFlops(const Invocation& call, const Job& job) {
  std::optional<double> each = job.settings().peak_flops_per_rank;
  if (!each && call.world.device().is_cuda() &&
      job.settings().engine.param_dtype == at::kBFloat16) {
    each = PeakBFloat16Flops(cuda::NameOf(call.world.device()));
  }
  return each ? std::optional(*each * call.world.size()) : each;
}

// Takes the steps, and reports each.
class Loop {
 public:
  Loop(const Invocation& call, Job& job, RunRecord* record)
      : call_(call),
        job_(job),
        record_(record),
        last_(call.config.config().steps()),
        peak_flops_(PeakFlops(call, job)),
        progress_(last_) {}

  absl::Status Run() {
    // A GPU works on a step while the host reports the one before. Checked runs do as a GPU does.
    const bool reports_late = !call_.world.device().is_cpu() || job_.settings().world.checked;
    std::deque<Launched> launched;
    while (job_.steps_done() < last_) {
      launched.push_back(Launch());
      const size_t ahead = reports_late && !IsMilestone(job_.steps_done()) ? 1 : 0;
      for (; launched.size() > ahead; launched.pop_front()) {
        TESSERA_RETURN_IF_ERROR(Report(launched.front()));
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Launched {
    Job::Step step;
    Job::StateBytes state;
  };

  bool IsMilestone(int64_t step) const {
    const int64_t period = call_.config.config().validate_every_steps();
    return step == last_ || (period > 0 && step % period == 0);
  }

  Launched Launch() {
    const cuda::NvtxRange range(absl::StrCat("step ", job_.steps_done() + 1));
    Launched launched{job_.Backpropagate(), job_.MeasureState()};
    job_.Update();
    return launched;
  }

  void AddMemory(const Job::StateBytes& state, StepMetrics& metrics) const {
    const at::Device device = call_.world.device();
    const at::Tensor bytes =
        at::tensor({PeakRssBytes(), state.parameters, state.gradients, state.optimizer,
                    device.is_cuda() ? cuda::PeakAllocatedBytes(device) : 0});
    call_.world.Everyone().AllReduce(bytes, ReduceOp::kMax);
    const auto* const most = bytes.data_ptr<int64_t>();
    metrics.peak_rss_bytes = most[0];
    metrics.parameter_bytes = most[1];
    metrics.gradient_bytes = most[2];
    metrics.optimizer_bytes = most[3];
    if (device.is_cuda()) metrics.peak_device_bytes = most[4];
  }

  absl::Status Report(const Launched& launched) {
    TESSERA_ASSIGN_OR_RETURN(const Job::Result result, job_.Read(launched.step));
    const int64_t step = launched.step.number;
    StepMetrics metrics{.step = step,
                        .loss = result.losses.total,
                        .terms = result.losses.terms,
                        .grad_norm = result.grad_norm,
                        .learning_rate = job_.settings().schedule.RateAt(step),
                        .samples = job_.settings().batch.global_size,
                        .tokens = job_.tokens_per_step(),
                        .tokens_seen = step * job_.tokens_per_step()};
    AddMemory(launched.state, metrics);
    metrics.seconds = watch_.Lap();
    if (const std::optional<double> flops = job_.FlopsPerStep(); flops && peak_flops_) {
      metrics.mfu = *flops / metrics.seconds / *peak_flops_;
    }
    absl::Status validated;
    if (IsMilestone(step) && job_.validates()) {
      const absl::StatusOr<double> loss = job_.Validate();
      if (loss.ok()) metrics.validation_loss = *loss;
      validated = loss.status();
      watch_.Lap();
    }
    if (record_) record_->AddMetrics(metrics.ToJson());
    call_.console.Progress(progress_.Next(metrics), /*keep=*/IsMilestone(step));
    return validated;
  }

  Invocation call_;
  Job& job_;
  RunRecord* record_;  // Null on all ranks but the first.
  int64_t last_;
  std::optional<double> peak_flops_;
  ProgressLine progress_;
  Stopwatch watch_;
};

}  // namespace

absl::Status Train(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(Job job, CreateJob(call.config, call.registry, call.world));
  TESSERA_ASSIGN_OR_RETURN(const std::string folder, ChooseOutFolder(call));
  TESSERA_RETURN_IF_ERROR(call.LogInto(folder));
  const Group everyone = call.world.Everyone();
  const bool records = everyone.rank() == 0;
  absl::StatusOr<RunRecord> record =
      records ? RunRecord::Start(folder, call.config.Resolved()) : RunRecord();
  TESSERA_RETURN_IF_ERROR(Agree(everyone, record.status()));
  call.Introduce(job);
  call.console.Say("Output:     " + std::filesystem::absolute(folder).string());

  Stopwatch whole;
  TESSERA_RETURN_IF_ERROR(Loop(call, job, records ? &*record : nullptr).Run());
  call.console.Say(absl::StrCat("Trained on ",
                                FormatCount(job.steps_done() * job.tokens_per_step()),
                                " tokens in ", FormatDuration(whole.Lap()), "."));
  return absl::OkStatus();
}

absl::Status Eval(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(
      Job job, CreateJob(call.config, call.registry, call.world, Job::Purpose::kEvaluate));
  if (call.line.out) TESSERA_RETURN_IF_ERROR(call.LogInto(*call.line.out));
  call.Introduce(job);
  TESSERA_ASSIGN_OR_RETURN(const double loss, job.Validate());
  call.console.Say(absl::StrFormat("Weights:    initial\nvalidation loss %.6f", loss));
  return absl::OkStatus();
}

}  // namespace tessera
