#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/files.h"
#include "base/format.h"
#include "base/process.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/folder_lock.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/cli/commands.h"
#include "trainer/cli/run_report.h"
#include "trainer/config/messages.h"
#include "trainer/job/initial_state.h"
#include "trainer/job/loop.h"
#include "trainer/job/run_notes.h"
#include "trainer/job/stored_model.h"
#include "trainer/prepare/prompts.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// The folder of a run, locked.
struct Out {
  std::string folder;
  Checkpoints checkpoints;
  std::optional<Checkpoint> newest;
};

// Everything that a run starts from.
struct Start {
  std::optional<Out> out;  // A new folder is created only once the job has passed its checks.
  std::optional<Checkpoint> resumed;
  Prepared prepared;
  std::optional<Prompts> prompts;
};

absl::StatusOr<Out> OpenOutFolder(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const CheckpointSettings settings,
                           CheckpointSettings::From(call.config.config()));
  TESSERA_ASSIGN_OR_RETURN(
      const std::string folder,
      FromFirstRank(call.world.Everyone(), [&]() -> absl::StatusOr<std::string> {
        if (!call.line.out) return NewOutFolder();
        TESSERA_RETURN_IF_ERROR(CreateFolder(*call.line.out));
        return *call.line.out;
      }));
  TESSERA_ASSIGN_OR_RETURN(Checkpoints checkpoints,
                           Checkpoints::Open(call.world, CheckpointsIn(folder), settings.options));
  TESSERA_ASSIGN_OR_RETURN(std::optional<Checkpoint> newest, checkpoints.Newest());
  return Out{folder, std::move(checkpoints), std::move(newest)};
}

// Returns "used" if a run has used the folder, or else "". It is an error if the folder is a
// checkpoint or a checkpoint directory.
absl::StatusOr<std::string> LookAtOut(const std::optional<std::string>& out) {
  if (!out) return "";
  const bool is_checkpoint_directory = Exists(fs::path(*out) / kLockFile) &&
                                       fs::weakly_canonical(*out).filename() == CheckpointsIn("");
  if (is_checkpoint_directory || Manifest::IsIn(*out)) {
    return BadInput(
        *out, is_checkpoint_directory ? " holds a run's checkpoints" : " is a checkpoint",
        ", and a new run would start inside it. To resume, give that run's own --out. To "
        "start a new run from these weights, name it in init.from.");
  }
  return Exists(CheckpointsIn(*out)) ? "used" : "";
}

// A config with both `phase` and `init.from` branches off that run.
absl::StatusOr<Prepared> PrepareBranch(const Invocation& call) {
  const config::Config& config = call.config.config();
  TESSERA_ASSIGN_OR_RETURN(
      std::optional<Checkpoint> trunk,
      FindCheckpointAt(call.world.Everyone(), WithHome(config.init().from()),
                       config.parallelism().fsdp().load_monolith_rank0_only()));
  if (!trunk) {
    return call.config.Locate(
        BadInput("phase goes on from a checkpoint, but there is none in init.from (",
                 config.init().from(), "). To take only the weights there, leave phase out."));
  }
  call.ReportPassedOver(*trunk);
  TESSERA_ASSIGN_OR_RETURN(Prepared prepared,
                           Prepared::OwnRun(*trunk, call.config, call.registry, call.world,
                                            Job::Purpose::kTrain, /*branches=*/true));
  prepared.initial.borrowed = std::move(trunk);
  return prepared;
}

absl::StatusOr<Prepared> Prepare(const Invocation& call, const std::optional<Checkpoint>& resumed) {
  constexpr Job::Purpose kTrain = Job::Purpose::kTrain;
  const config::Config& config = call.config.config();
  if (resumed) return Prepared::OwnRun(*resumed, call.config, call.registry, call.world, kTrain);
  if (!config.phase().empty() && !config.init().from().empty()) return PrepareBranch(call);
  return Prepared::NewRun(call.config, call.registry, call.world, kTrain);
}

absl::StatusOr<Start> FindStart(const Invocation& call) {
  const Group everyone = call.world.Everyone();
  Start start;
  TESSERA_ASSIGN_OR_RETURN(const std::string used,
                           FromFirstRank(everyone, [&] { return LookAtOut(call.line.out); }));
  if (!used.empty()) {
    TESSERA_ASSIGN_OR_RETURN(Out out, OpenOutFolder(call));
    start.resumed = start.out.emplace(std::move(out)).newest;
  }
  if (start.resumed) call.ReportPassedOver(*start.resumed);
  TESSERA_ASSIGN_OR_RETURN(start.prepared, Prepare(call, start.resumed));
  start.prepared.initial.on_reference_progress = [&call](int64_t done, int64_t total) {
    call.console.Progress(absl::StrCat("DPO's reference: ", FormatCount(done), " of ",
                                       FormatCount(total), " samples"),
                          /*keep=*/false);
    return Agree(call.world.Everyone(),
                 PendingStop(std::nullopt) == StopRequest::kSignal
                     ? absl::CancelledError("Stopped by a signal before the first step.")
                     : absl::OkStatus());
  };
  return start;
}

absl::Status EncodePrompts(const Invocation& call, const Job& job, Start& start) {
  const config::Config& config = start.prepared.config.config();
  config::Generate generate = config.generate();
  if (generate.prompts().empty()) return absl::OkStatus();
  if (!generate.has_chat()) generate.set_chat(start.prepared.has_chats);
  absl::StatusOr<Prompts> prompts =
      Prompts::Encode(call.world.Everyone(), generate, config.seed(), job.runner().model(),
                      start.prepared.initial.side_files);
  if (absl::IsInvalidArgument(prompts.status())) {
    return call.config.Locate(BadInput("generate.prompts: ", prompts.status().message()));
  }
  TESSERA_ASSIGN_OR_RETURN(start.prompts, std::move(prompts));
  return absl::OkStatus();
}

// How long to wait for the data's hashes. The other ranks wait for the first in a collective, which
// must not time out.
std::chrono::milliseconds PatienceForHashes(const Job& job) {
  return std::min<std::chrono::milliseconds>(std::chrono::seconds(10),
                                             job.settings().world.timeout / 2);
}

void Introduce(const Invocation& call, const Job& job, const Start& start, Facts more) {
  call.Introduce(job, start.prepared.facts);
  more.emplace_back("Output", fs::absolute(start.out.value().folder));
  call.console.SayLines(FormatFacts(more));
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
                                           call.line.out ? "" : " with --out=" + ShellWord(folder),
                                           "."));
}

absl::Status TakeSteps(const Invocation& call, Job& job, DataHashes& hashes, Start& start) {
  Out& out = start.out.value();
  const int64_t first_step = job.steps_done();
  InitialState& initial = start.prepared.initial;
  RunNotes notes{first_step, job.position(), call.registry.WithDefaults(start.prepared.Recorded()),
                 job.source().Identity(), std::move(initial.side_files)};
  notes.origin = initial.origin;
  notes.tokens = job.TokensAt(job.position());
  notes.phase = job.phase();
  notes.base = initial.base;
  notes.reference_margins = job.SavedReference();
  notes.choices = start.prepared.choices;
  notes.has_former_defaults = start.resumed && RunNotes::Of(*start.resumed)->has_former_defaults;
  const SettingsRecord settings{out.folder, first_step,
                                start.resumed ? start.resumed->notes().files.at(kConfigNote) : ""};
  std::optional<RunRecord> record;
  const auto open_record = [&]() -> absl::StatusOr<std::string> {
    TESSERA_ASSIGN_OR_RETURN(record, RunRecord::Open(settings, ToText(notes.config)));
    return settings.HasUsersConfig() ? "Your config.textproto stays as it is. See settings/." : "";
  };
  TESSERA_ASSIGN_OR_RETURN(const std::string remark,
                           FromFirstRank(call.world.Everyone(), open_record));
  Saver saver(call, job, hashes, std::move(out.checkpoints), CheckpointsIn(out.folder),
              std::move(notes), start.resumed);
  TESSERA_RETURN_IF_ERROR(saver.Prepare());
  TESSERA_RETURN_IF_ERROR(call.LogInto(out.folder));

  Facts facts = {{"Saving", saver.Describe()}};
  if (!job.phase().earlier.empty()) {
    facts.emplace_back("Phase", absl::StrCat(start.prepared.given.phase(), ", ",
                                             job.phase().Describe(job.source())));
  }
  if (!remark.empty()) facts.emplace_back("Record", remark);
  if (start.resumed && !initial.starts_phase && hashes.unknown() > 0) {
    facts.emplace_back("Unhashed",
                       absl::StrCat(FormatCount(hashes.unknown()),
                                    " of the data's files, which are only spot-checked"));
  }
  Introduce(call, job, start, std::move(facts));

  const absl::Time begin = absl::Now();
  RunReport report(call, job);
  int64_t tokens = 0;
  Training training{job,
                    hashes,
                    saver,
                    record,
                    tokens,
                    std::bind_front(&RunReport::Wants, &report),
                    std::bind_front(&RunReport::Add, &report)};
  if (start.prompts) training.generate = [&] { return start.prompts->Continue(job.runner()); };
  const absl::StatusOr<StopRequest> stop = RunSteps(call, training);
  const absl::Duration took = absl::Now() - begin;
  // A failed run needs its report the most. A report that cannot be written does not fail a run.
  if (job.steps_done() > first_step) {
    if (const absl::Status written = report.Write(out.folder); !written.ok() && stop.ok()) {
      call.console.Say(absl::StrCat("The report is missing. ", written.message()));
    }
  }
  TESSERA_RETURN_IF_ERROR(stop.status());
  call.console.Say(absl::StrCat("Trained on ", FormatCount(tokens), " tokens in ",
                                FormatDuration(absl::ToDoubleSeconds(took)), "."));
  return Conclude(call, job, out.folder, *stop);
}

}  // namespace

absl::Status Train(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(Start start, FindStart(call));
  TESSERA_ASSIGN_OR_RETURN(
      Job job, CreateJob(start.prepared.config, call.registry, call.world, start.prepared.initial));
  start.prepared.initial.borrowed.reset();
  start.prepared.initial.stored.reset();
  TESSERA_RETURN_IF_ERROR(CheckTracedSteps(call.line, job));
  std::string stored_hashes;
  if (start.resumed && !start.prepared.initial.starts_phase) {
    TESSERA_RETURN_IF_ERROR(
        Agree(call.world.Everyone(), CheckSameData(*start.resumed, job.source().Identity())));
    stored_hashes = RunNotes::Of(*start.resumed).value().data_hashes;
  }
  if (job.steps_done() == job.last_step() && start.prepared.initial.starts_phase) {
    return BadInput("The new phase has no step to take, as the run ends at step ", job.last_step(),
                    ". Raise steps, tokens or epochs, which count from the start of the run.");
  }
  if (job.steps_done() == job.last_step()) {
    Introduce(call, job, start, {});
    call.console.Say(
        "The run has taken all its steps, and stays as it is. To go on, raise steps or epochs. To "
        "validate it, use eval.");
    return absl::OkStatus();
  }
  TESSERA_RETURN_IF_ERROR(EncodePrompts(call, job, start));
  DataHashes hashes(call.world.Everyone(), job.source().Files(), job.validation().Files(),
                    stored_hashes, PatienceForHashes(job));
  TESSERA_RETURN_IF_ERROR(hashes.Verify());
  if (!start.out) {
    TESSERA_ASSIGN_OR_RETURN(Out out, OpenOutFolder(call));
    if (start.out.emplace(std::move(out)).newest) {
      return BadInput("Another run has used ", start.out->folder,
                      " while this one was starting. To resume it, start again.");
    }
  }
  return TakeSteps(call, job, hashes, start);
}

}  // namespace tessera
