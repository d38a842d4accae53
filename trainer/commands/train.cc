#include "trainer/commands/train.h"

#include <ATen/ATen.h>
#include <absl/strings/str_format.h>

#include <chrono>
#include <filesystem>
#include <string>
#include <utility>

#include "parallel/status.h"
#include "trainer/agree.h"
#include "trainer/report/format.h"
#include "trainer/report/metrics.h"
#include "trainer/report/out_folder.h"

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

// Gives all metrics but the time and the validation loss.
absl::StatusOr<StepMetrics> Step(Job& job, const Group& everyone) {
  const Job::Gradients gradients = job.Backpropagate();
  const Job::StateBytes state = job.MeasureState();
  TESSERA_RETURN_IF_ERROR(job.Update(gradients));

  const at::Tensor bytes =
      at::tensor({PeakRssBytes(), state.parameters, state.gradients, state.optimizer});
  everyone.AllReduce(bytes, ReduceOp::kMax);
  const auto* const most = bytes.data_ptr<int64_t>();
  const int64_t step = job.steps_done();
  return StepMetrics{.step = step,
                     .loss = gradients.losses.total,
                     .terms = gradients.losses.terms,
                     .grad_norm = gradients.norm,
                     .learning_rate = job.settings().schedule.RateAt(step),
                     .samples = job.settings().batch.global_size,
                     .tokens = job.tokens_per_step(),
                     .tokens_seen = step * job.tokens_per_step(),
                     .peak_rss_bytes = most[0],
                     .parameter_bytes = most[1],
                     .gradient_bytes = most[2],
                     .optimizer_bytes = most[3]};
}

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

  const int64_t last = call.config.config().steps();
  const int64_t period = call.config.config().validate_every_steps();
  ProgressLine progress(last);
  Stopwatch whole;
  for (Stopwatch watch; job.steps_done() < last;) {
    TESSERA_ASSIGN_OR_RETURN(StepMetrics metrics, Step(job, everyone));
    metrics.seconds = watch.Lap();
    const bool milestone = metrics.step == last || (period > 0 && metrics.step % period == 0);
    if (milestone && job.validates()) {
      metrics.validation_loss = job.Validate().total;
      watch.Lap();
    }
    if (records) record->AddMetrics(metrics.ToJson());
    call.console.Progress(progress.Next(metrics), /*keep=*/milestone);
  }
  call.console.Say(absl::StrCat("Trained on ", FormatCount(last * job.tokens_per_step()),
                                " tokens in ", FormatDuration(whole.Lap()), "."));
  return absl::OkStatus();
}

absl::Status Eval(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(
      Job job, CreateJob(call.config, call.registry, call.world, Job::Purpose::kEvaluate));
  if (call.line.out) TESSERA_RETURN_IF_ERROR(call.LogInto(*call.line.out));
  call.Introduce(job);
  call.console.Say(
      absl::StrFormat("Weights:    initial\nvalidation loss %.6f", job.Validate().total));
  return absl::OkStatus();
}

}  // namespace tessera
