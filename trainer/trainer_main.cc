#include "trainer/trainer_main.h"

#include <c10/util/Logging.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "autograd/saved_tensors.h"
#include "base/files.h"
#include "base/process.h"
#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "trainer/cli/command_line.h"
#include "trainer/cli/commands.h"
#include "trainer/cli/exit_status.h"
#include "trainer/cli/rank.h"
#include "trainer/cli/request.h"
#include "trainer/families/built_ins.h"
#include "trainer/job/stop_request.h"
#include "trainer/prepare/fine_tuning.h"
#include "trainer/prepare/helper.h"

namespace tessera {
namespace {

using Command = CommandLine::Command;

int RunPlan(const Request& request) {
  const auto run = [&] {
    UseThreads(1);
    EnableSavedTensorHooks();
    return PrintError(Plan(request.line, request.config, request.registry));
  };
  return Guarded(run, [](const std::string& failure) { PrintError(absl::InternalError(failure)); });
}

// Asks a child process, as this one could not fork its ranks once it had started CUDA.
int CountGpus() {
  const pid_t child = fork();
  if (child == 0) _exit(static_cast<int>(cuda::Probe().gpus.size()));
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status)
                                                                               : 0;
}

int Launch(Request& request) {
  if (request.line.command == Command::kPlan && !request.line.calibrate) return RunPlan(request);
  std::vector<int> caught =
      request.line.command == Command::kTrain ? CatchStopSignals() : std::vector<int>();
  std::signal(SIGQUIT, SIG_IGN);  // Until a rank has something to print.
  caught.push_back(SIGQUIT);
  // Otherwise a rank that writes to a dead peer would die too, and be blamed.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A write beyond `ulimit -f` then fails, and names its file.
  if (!request.line.ranks) {
    const absl::StatusOr<std::optional<Rendezvous>> place = Rendezvous::FromEnvironment();
    if (!place.ok()) return PrintError(place.status());
    if (place->has_value()) return RunLaunchedRank(request, place->value(), caught);
    if (const config::Config& config = request.config.config(); IsFineTuning(config)) {
      const bool trains = request.line.command == Command::kTrain;
      request.line.ranks =
          trains && config.device() != config::Config::CPU ? std::max(1, CountGpus()) : 1;
    }
  }
  request.world.may_share_gpus = request.line.is_demo();
  return LaunchRanks(request, caught);
}

}  // namespace

int TrainerMain(int argc, char** argv, Registry registry) {
  FillClosedStreams();
  const absl::StatusOr<CommandLine> line =
      CommandLine::Parse(std::vector<std::string>(argv + 1, argv + argc));
  if (!line.ok()) return PrintError(line.status());
  if (line->command == Command::kHelp) {
    absl::PrintF("%s", CommandLine::Usage());
    return 0;
  }
  if (line->command == Command::kVersion) {
    absl::PrintF("Tessera %s\nBackends: %s\n", Version(), BuiltInBackends());
    return 0;
  }
  // `bazel run` starts a binary in its runfiles.
  if (const char* const typed_in = std::getenv("BUILD_WORKING_DIRECTORY");
      typed_in && chdir(typed_in) != 0) {
    return PrintError(BadInput(DescribeFileError("enter", typed_in)));
  }
  if (line->command == Command::kTokenize) return PrintError(ExecTokenize(line->tokenize_flags));
  // c10d logs each retry of a connection, and each error that it also throws.
  FLAGS_caffe2_log_level = c10::GLOG_FATAL;
  if (std::getenv("TORCH_CPP_LOG_LEVEL") != nullptr) c10::initLogging();

  AddBuiltIns(registry);
  absl::StatusOr<Request> request = Request::Load(*line, std::move(registry));
  return request.ok() ? Launch(*request) : PrintError(request.status());
}

}  // namespace tessera
