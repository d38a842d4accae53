#include "trainer/trainer_main.h"

#include <ATen/Parallel.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <c10/util/Logging.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "autograd/saved_tensors.h"
#include "parallel/launcher.h"
#include "parallel/status.h"
#include "trainer/arena.h"
#include "trainer/built_ins.h"
#include "trainer/commands/command_line.h"
#include "trainer/commands/eval.h"
#include "trainer/commands/export.h"
#include "trainer/commands/plan.h"
#include "trainer/commands/stop_request.h"
#include "trainer/commands/train.h"
#include "trainer/commands/verify.h"
#include "trainer/config/merged_config.h"
#include "trainer/config/settings.h"
#include "trainer/files.h"
#include "trainer/report/log.h"

namespace tessera {
namespace {

using Command = CommandLine::Command;

constexpr int kFailed = 1;
constexpr int kBadInput = 2;
constexpr int kResumable = 75;  // EX_TEMPFAIL

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  if (absl::IsCancelled(status)) return kResumable;
  return absl::IsInvalidArgument(status) ? kBadInput : kFailed;
}

int Report(const absl::Status& status) {
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.message());
  return ExitStatus(status);
}

// Every rank finds the same mistake in the devices, so the first alone says it. The others linger,
// as a launcher would stop the first on seeing them end.
int ReportJoin(const absl::Status& status, int rank) {
  if (rank == 0 || !absl::IsInvalidArgument(status)) return Report(status);
  sleep(2);
  return kBadInput;
}

// All that is known before any rank starts.
struct Request {
  CommandLine line;
  MergedConfig config;
  WorldOptions world;
  Registry registry;
};

absl::Status Load(Request& request) {
  // `bazel run` starts a binary in its runfiles.
  if (const char* const typed_in = std::getenv("BUILD_WORKING_DIRECTORY");
      typed_in && chdir(typed_in) != 0) {
    return BadInput(DescribeFileError("enter", typed_in));
  }
  for (const std::string& file : request.line.configs) {
    TESSERA_RETURN_IF_ERROR(request.config.MergeFile(file));
  }
  for (const std::string& text : request.line.sets) {
    TESSERA_RETURN_IF_ERROR(request.config.MergeText(text, "--set"));
  }
  const absl::StatusOr<Settings> settings = Settings::From(request.config.config());
  if (settings.ok()) request.world = settings->world;
  return request.config.Locate(settings.status());
}

int Threads(const World& world) {
  const char* const limit = std::getenv("OMP_NUM_THREADS");
  int most = 0;
  const bool limited = limit != nullptr && absl::SimpleAtoi(limit, &most) && most > 0;
  return limited ? std::min(most, world.threads_per_rank()) : world.threads_per_rank();
}

// Or the next file that is opened would get the number of a closed stream, and its text.
void FillClosedStreams() {
  int fd = 0;
  do {
    fd = open("/dev/null", O_RDWR);
  } while (fd >= 0 && fd <= STDERR_FILENO);
  if (fd >= 0) close(fd);
}

absl::Status RunCommand(const Request& request, World& world) {
  {
    const WithoutGlooChatter quiet;
    world.Everyone();
  }
  Console console(world.rank());
  const Invocation call{request.line, request.config, request.registry, world, console};
  if (request.line.calibrate) return PrintCalibration(call);
  if (request.line.command == Command::kEval) return Eval(call);
  if (request.line.command == Command::kExport) return Export(call);
  return request.line.command == Command::kVerify ? Verify(call) : Train(call);
}

// Returns the status of `run`, or reports what it throws.
int Guarded(const std::string& who, const std::function<int()>& run) {
  std::string failure;
  try {
    const int status = run();
    if (status != 0 || (std::fflush(stdout) == 0 && std::ferror(stdout) == 0)) return status;
    return Report(absl::UnavailableError("Could not write to standard output."));
  } catch (const c10::Error& error) {
    LogError(error.what());
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    LogError(error.what());
    failure = error.what();
  }
  return Report(absl::InternalError(absl::StrCat(who, ": ", failure)));
}

int RunPlan(const Request& request) {
  return Guarded("plan", [&] {
    at::set_num_threads(1);
    EnableSavedTensorHooks();
    return Report(Plan(request.line, request.config, request.registry));
  });
}

int RunRank(const Request& request, const Rendezvous& place) {
  std::optional<World> world;  // Peers must not see it end before this rank has said why.
  return Guarded(absl::StrCat("Rank ", place.rank), [&] {
    absl::StatusOr<World> joined = World::Join(place, request.world);
    if (!joined.ok()) return ReportJoin(request.config.Locate(joined.status()), place.rank);
    world = *std::move(joined);
    // When NCCL times out, its watchdog's log is the only report.
    if (world->device().is_cuda()) {
      FLAGS_caffe2_log_level = std::min(FLAGS_caffe2_log_level, c10::GLOG_ERROR);
    }
    at::set_num_threads(Threads(*world));
    UseArenaForTensors();
    EnableSavedTensorHooks();

    const absl::Status status = RunCommand(request, *world);
    if (!status.ok()) LogError(status.message());
    if (place.rank == 0) Report(status);
    world->Leave();
    return ExitStatus(status);
  });
}

int Launch(Request& request) {
  if (request.line.command == Command::kPlan && !request.line.calibrate) return RunPlan(request);
  const std::vector<int> caught =
      request.line.command == Command::kTrain ? CatchStopSignals() : std::vector<int>();
  if (!request.line.ranks) {
    const absl::StatusOr<std::optional<Rendezvous>> place = Rendezvous::FromEnvironment();
    if (!place.ok()) return Report(place.status());
    if (place->has_value()) return RunRank(request, place->value());
  }
  request.world.may_share_gpus = request.line.is_demo();
  const LaunchResult result = LaunchLocalRanks(
      request.line.RanksToStart(), [&](const Rendezvous& place) { return RunRank(request, place); },
      caught);
  const bool is_ours = result.exit_status <= kBadInput || result.exit_status == kResumable;
  if (result.exit_status == 0 || (result.rank_exited && is_ours)) {
    return result.exit_status;
  }
  return Report(
      absl::AbortedError(absl::StrCat(isatty(STDERR_FILENO) != 0 ? "\n" : "", result.failure)));
}

}  // namespace

int TrainerMain(int argc, char** argv, Registry registry) {
  FillClosedStreams();
  const absl::StatusOr<CommandLine> line =
      CommandLine::Parse(std::vector<std::string>(argv + 1, argv + argc));
  if (!line.ok()) return Report(line.status());
  if (line->command == Command::kHelp) {
    absl::PrintF("%s", CommandLine::Usage());
    return 0;
  }
  // c10d logs each retry of a connection, and each error that it also throws.
  if (std::getenv("TORCH_CPP_LOG_LEVEL") == nullptr) FLAGS_caffe2_log_level = c10::GLOG_FATAL;

  AddBuiltIns(registry);
  Request request{.line = *line, .registry = std::move(registry)};
  const absl::Status loaded = Load(request);
  return loaded.ok() ? Launch(request) : Report(loaded);
}

}  // namespace tessera
