#include "trainer/commands/train.h"

#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "absl/time/clock.h"
#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/base/format.h"
#include "trainer/base/out_folder.h"
#include "trainer/base/process.h"
#include "trainer/commands/loop.h"
#include "trainer/commands/recorder.h"
#include "trainer/commands/run_report.h"
#include "trainer/job/origin.h"
#include "trainer/job/run_notes.h"

namespace tessera {
namespace {

// The folder of a run, locked.
struct Out {
  std::string folder;
  Checkpoints checkpoints;
};

absl::StatusOr<Out> TakeOut(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const CheckpointSettings settings,
                           CheckpointSettings::From(call.config.config()));
  TESSERA_ASSIGN_OR_RETURN(
      const std::string folder,
      FromFirstRank(call.world.Everyone(), [&]() -> absl::StatusOr<std::string> {
        if (!call.line.out) return NewOutFolder();
        TESSERA_RETURN_IF_ERROR(CreateFolder(*call.line.out));
        return *call.line.out;
      }));
  const WithoutGlooChatter quiet;
  TESSERA_ASSIGN_OR_RETURN(Checkpoints checkpoints,
                           Checkpoints::Open(call.world, CheckpointsIn(folder), settings.options));
  return Out{folder, std::move(checkpoints)};
}

bool OutWasUsed(const Invocation& call) {
  std::error_code error;
  const bool used = call.line.out && std::filesystem::exists(CheckpointsIn(*call.line.out), error);
  return !BroadcastText(call.world.Everyone(), used ? "used" : "", 0).empty();
}

absl::Status Conclude(const Invocation& call, const Job& job, const std::string& folder,
                      StopRequest stop) {
  if (stop == StopRequest::kNone) return absl::OkStatus();
  const std::string stopped =
      absl::StrCat("Stopped ", stop == StopRequest::kSignal ? "by a signal" : "at max_seconds",
                   " after step ", job.steps_done(), " of ", job.last_step(), ".");
  if (!job.settings().checkpoint.enabled) {
    return absl::AbortedError(stopped + " Nothing was saved, as checkpoint.enabled is false.");
  }
  return absl::CancelledError(absl::StrCat(stopped, " To resume, run the same command",
                                           call.line.out ? "" : " with --out=" + folder, "."));
}

}  // namespace

absl::Status Train(const Invocation& call) {
  MergedConfig config = call.config;
  TESSERA_RETURN_IF_ERROR(AddPretrainedFields(config, call.world.Everyone()));

  // A new folder is made only once the job is known to be sound.
  std::optional<Out> out;
  std::optional<Checkpoint> newest;
  if (OutWasUsed(call)) {
    TESSERA_ASSIGN_OR_RETURN(Out taken, TakeOut(call));
    TESSERA_ASSIGN_OR_RETURN(newest, out.emplace(std::move(taken)).checkpoints.Newest());
    TESSERA_RETURN_IF_ERROR(call.LogInto(out->folder));
  }
  if (newest) {
    call.ReportPassedOver(*newest);
    TESSERA_RETURN_IF_ERROR(Agree(call.world.Everyone(), CheckResumable(*newest, config)));
  }
  TESSERA_ASSIGN_OR_RETURN(Origin origin,
                           newest ? Origin::OfOwnRun(*newest, config.config(), /*resumes=*/true)
                                  : Origin::OfNewRun(config, call.world.Everyone()));
  TESSERA_ASSIGN_OR_RETURN(Job job, CreateJob(config, call.registry, call.world, origin));
  TESSERA_RETURN_IF_ERROR(CheckTracedSteps(call.line, job));
  if (newest) {
    TESSERA_RETURN_IF_ERROR(
        Agree(call.world.Everyone(), CheckSameData(*newest, job.source().Identity())));
  }
  if (!out) {
    TESSERA_ASSIGN_OR_RETURN(Out taken, TakeOut(call));
    TESSERA_ASSIGN_OR_RETURN(newest, out.emplace(std::move(taken)).checkpoints.Newest());
    if (newest) {
      return BadInput("Another run has used ", out->folder,
                      " while this one was starting. To resume it, start again.");
    }
    TESSERA_RETURN_IF_ERROR(call.LogInto(out->folder));
  }
  TESSERA_ASSIGN_OR_RETURN(
      Recorder recorder, Recorder::Start(call, out->folder, job, std::move(out->checkpoints),
                                         {job.steps_done(), job.position(), config.WithDefaults(),
                                          job.source().Identity(), std::move(origin.side_files)}));
  call.Introduce(job);
  call.console.Say("Output:     " + std::filesystem::absolute(out->folder).string());
  if (job.steps_done() == job.last_step()) {
    call.console.Say(
        "The run has taken all its steps. To go on, raise steps or epochs. To validate it, use "
        "eval.");
    return absl::OkStatus();
  }

  const absl::Time start = absl::Now();
  RunReport report(call, job);
  const absl::StatusOr<StopRequest> stop = RunSteps(call, job, recorder, report);
  const absl::Duration took = absl::Now() - start;
  // A run that has failed needs its report the most, and one that has not is no worse without.
  if (const absl::Status written = report.Write(out->folder); !written.ok() && stop.ok()) {
    call.console.Say(absl::StrCat("The report is missing. ", written.message()));
  }
  TESSERA_RETURN_IF_ERROR(stop.status());
  call.console.Say(absl::StrCat(
      "Trained on ", FormatCount((job.steps_done() - origin.steps_done) * job.tokens_per_step()),
      " tokens in ", FormatDuration(absl::ToDoubleSeconds(took)), "."));
  return Conclude(call, job, out->folder, *stop);
}

}  // namespace tessera
