#include "trainer/trainer_main.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <c10/util/Logging.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autograd/saved_tensors.h"
#include "parallel/call_history.h"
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
#include "trainer/config/messages.h"
#include "trainer/config/settings.h"
#include "trainer/files.h"
#include "trainer/first_failure.h"
#include "trainer/process.h"
#include "trainer/report/log.h"
#include "trainer/sameness.h"

namespace tessera {
namespace {

using Command = CommandLine::Command;

constexpr const char* kVersion = "0.1.0";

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
  if (!settings.ok()) return request.config.Locate(settings.status());
  request.world = settings->world;
  if (settings->checkpoint.enabled || !request.line.max_restarts) return absl::OkStatus();
  return request.config.Locate(
      BadInput("checkpoint.enabled is false, so --max_restarts has nothing to resume from."));
}

// All that decides which collectives a rank makes, and what it computes.
std::map<std::string, std::string> FactsOf(const Request& request) {
  const CommandLine& line = request.line;
  std::map<std::string, std::string> facts = Flatten(request.config.config());
  facts.insert({{"the version", absl::StrCat(kVersion, " with libtorch ", TORCH_VERSION)},
                {"the command", CommandLine::NameOf(line.command)},
                {"--against", absl::StrJoin(line.againsts, " ")},
                {"--out", line.out ? "given" : "not given"},
                {"--trace", line.trace ? "given" : "not given"}});
  if (line.step) facts["--step"] = absl::StrCat(*line.step);
  return facts;
}

absl::Status RunCommand(const Request& request, World& world) {
  {
    const WithoutGlooChatter quiet;
    world.Everyone();
  }
  TESSERA_RETURN_IF_ERROR(CheckSameOnAll(world.Everyone(), FactsOf(request)));
  Console console(world.rank());
  const Invocation call{request.line, request.config, request.registry, world, console};
  if (request.line.calibrate) return PrintCalibration(call);
  if (request.line.command == Command::kEval) return Eval(call);
  if (request.line.command == Command::kExport) return Export(call);
  return request.line.command == Command::kVerify ? Verify(call) : Train(call);
}

// Returns the status of `run`, or hands what it throws to `report`.
int Guarded(const std::function<int()>& run,
            const std::function<void(const std::string&)>& report) {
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
  report(failure);
  return kFailed;
}

int RunPlan(const Request& request) {
  const auto run = [&] {
    UseThreads(1);
    EnableSavedTensorHooks();
    return Report(Plan(request.line, request.config, request.registry));
  };
  return Guarded(run, [](const std::string& failure) { Report(absl::InternalError(failure)); });
}

// The first rank of several hosts serves the store. After a restart, that of the failed attempt may
// still be there, and knows this rank already.
absl::StatusOr<c10::intrusive_ptr<c10d::Store>> ConnectAfresh(const Rendezvous& place,
                                                              std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  do {
    TESSERA_ASSIGN_OR_RETURN(auto store, place.Connect(timeout));
    try {
      if (store->add(absl::StrCat("arrivals/", place.rank), 1) == 1) return store;
    } catch (const c10::Error& error) {
      LogError(error.what());  // It has just ended.
    }
    sleep(1);
  } while (std::chrono::steady_clock::now() < deadline);
  return absl::UnavailableError(absl::StrCat("The job at ", place.host, ":", place.port,
                                             " has a rank ", place.rank,
                                             " already. Give each host its own --host_index."));
}

void SetUpProcess(const World& world) {
  // When NCCL times out, its watchdog's log is the only report.
  if (world.device().is_cuda()) {
    FLAGS_caffe2_log_level = std::min(FLAGS_caffe2_log_level, c10::GLOG_ERROR);
  }
  UseThreads(world.threads_per_rank());
  ExplainBusErrors(kBadInput);
  PrintOnQuit([rank = world.rank(), history = world.history()] {
    return absl::StrCat("Rank ", rank, "'s latest collectives:\n",
                        history ? history->ToString() : "");
  });
  UseArenaForTensors();
  EnableSavedTensorHooks();
}

int RunRank(const Request& request, const Rendezvous& place) {
  c10::intrusive_ptr<c10d::Store> store;
  std::optional<World> world;  // Peers must not see it end before this rank has said why.
  const auto run = [&] {
    if (place.world_size > 1) {
      const auto connected = request.line.hosts ? ConnectAfresh(place, request.world.timeout)
                                                : place.Connect(request.world.timeout);
      if (!connected.ok()) return Report(connected.status());
      store = *connected;
    }
    absl::StatusOr<World> joined =
        store ? World::Join(store, place.rank, place.world_size, request.world)
              : World::Join(place, request.world);
    if (!joined.ok()) return ReportJoin(request.config.Locate(joined.status()), place.rank);
    world = *std::move(joined);
    SetUpProcess(*world);
    const absl::Status status = RunCommand(request, *world);
    if (!status.ok()) LogError(status.message());
    if (place.rank == 0) Report(status);
    world->Leave();
    return ExitStatus(status);
  };
  return Guarded(run, [&](const std::string& failure) {
    if (!store || IsFirstFailure(store, failure)) {
      absl::FPrintF(stderr, "Rank %d: %s\n", place.rank, failure);
    }
    world.reset();
    if (store && place.serves_store()) {
      sleep(2);  // For the others to learn that they are not the first.
    }
  });
}

int LaunchRanks(const Request& request, const std::vector<int>& forwarded) {
  const CommandLine& line = request.line;
  const int ranks = line.RanksToStart();
  std::optional<Rendezvous> first;
  if (line.hosts) {
    first = {line.host_index.value() * ranks, *line.hosts * ranks, line.first_host, line.port};
  }
  for (int restarts = 0;; ++restarts) {
    const LaunchResult result = LaunchLocalRanks(
        ranks, [&](const Rendezvous& place) { return RunRank(request, place); }, forwarded, first);
    const bool is_ours = result.exit_status <= kBadInput || result.exit_status == kResumable;
    const int status = result.exit_status == 0 || (result.rank_exited && is_ours)
                           ? result.exit_status
                           : Report(absl::AbortedError(absl::StrCat(
                                 isatty(STDERR_FILENO) != 0 ? "\n" : "", result.failure)));
    if (status == kFailed && result.rank_exited && line.hosts) {
      absl::FPrintF(stderr, "%s The cause is printed on one of the hosts.\n", result.failure);
    }
    if (status != kFailed || result.signalled || restarts == line.max_restarts.value_or(0)) {
      return status;
    }
    absl::FPrintF(stderr, "Restart %d of %d.\n", restarts + 1, line.max_restarts.value());
  }
}

int Launch(Request& request) {
  if (request.line.command == Command::kPlan && !request.line.calibrate) return RunPlan(request);
  std::vector<int> caught =
      request.line.command == Command::kTrain ? CatchStopSignals() : std::vector<int>();
  std::signal(SIGQUIT, SIG_IGN);  // Until a rank has something to print.
  caught.push_back(SIGQUIT);
  if (!request.line.ranks) {
    const absl::StatusOr<std::optional<Rendezvous>> place = Rendezvous::FromEnvironment();
    if (!place.ok()) return Report(place.status());
    if (place->has_value()) return RunRank(request, place->value());
  }
  request.world.may_share_gpus = request.line.is_demo();
  return LaunchRanks(request, caught);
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
