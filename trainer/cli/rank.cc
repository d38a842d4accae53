#include "trainer/cli/rank.h"

#include <c10/util/Logging.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "autograd/saved_tensors.h"
#include "base/arena.h"
#include "base/process.h"
#include "parallel/agree.h"
#include "parallel/call_history.h"
#include "parallel/status.h"
#include "trainer/cli/commands.h"
#include "trainer/cli/exit_status.h"
#include "trainer/cli/failure_watch.h"
#include "trainer/cli/stall_watch.h"
#include "trainer/job/stop_request.h"
#include "trainer/report/log.h"

namespace tessera {
namespace {

using namespace std::chrono_literals;
using Command = CommandLine::Command;
using Store = c10::intrusive_ptr<c10d::Store>;

// Connects to the store of a job on several hosts, which rank 0 serves. After a restart, the failed
// attempt's store may still be up, and its ranks may not even know of the failure, so this retries
// until it reaches a fresh store.
absl::StatusOr<Store> ConnectAfresh(const Request& request, const Rendezvous& place,
                                    const Attempt& attempt) {
  const std::string job = absl::StrCat("The job at ", place.host, ":", place.port);
  absl::Status taken =
      BadInput(job, " has a rank ", place.rank,
               " already. Give each host its own --host_index, and each job its own port.");
  const absl::Status lingers =
      absl::UnavailableError(job + " has failed, but its rank 0 has not ended.");
  // Long enough for the other ranks to time out on a missing rank, and then to end.
  const auto deadline = std::chrono::steady_clock::now() + 2 * request.world.timeout + 5s;
  absl::Status obstacle = lingers;
  const std::string launcher = absl::StrCat(attempt.launcher, "/");
  const std::string own = absl::StrCat(launcher, attempt.number);
  do {
    TESSERA_ASSIGN_OR_RETURN(Store store, place.Connect(request.world.timeout));
    try {
      if (FailureWatch::HasFailed(*store)) {
        obstacle = lingers;
      } else if (const std::string holder =
                     store->compareSet(absl::StrCat("arrivals/", place.rank), "", own);
                 holder == own) {
        return store;
      } else if (holder.starts_with(launcher)) {
        FailureWatch::Abandon(*store, kFailed);
      } else if (request.line.max_restarts.value_or(0) == 0) {
        return taken;
      } else if (std::exchange(obstacle, taken) != taken &&
                 place.rank % request.line.RanksToStart() == 0) {
        // This host may have been restarted, or started by mistake. A healthy job must keep
        // running.
        absl::FPrintF(stderr, "%s has a rank %d already. Waiting for it to restart.\n", job,
                      place.rank);
      }
    } catch (const c10::Error& error) {
      // Perhaps the store has just ended, and the next attempt's will come up.
      obstacle = absl::UnavailableError(
          absl::StrCat("Rank ", place.rank, ": ", error.what_without_backtrace()));
    }
    std::this_thread::sleep_for(250ms);
  } while (std::chrono::steady_clock::now() < deadline);
  return obstacle;
}

// Ends the process on a stop signal that comes before `joined`. A signal is normally obeyed between
// steps, but there is no step yet and nothing to save. It first waits a few seconds, so that a job
// that is about to begin can stop on all ranks together.
void ObeyStopUntil(const absl::Notification& joined, std::atomic_flag& has_reported) {
  while (PendingStop(std::nullopt) != StopRequest::kSignal) {
    if (joined.WaitForNotificationWithTimeout(absl::Milliseconds(100))) return;
  }
  if (joined.WaitForNotificationWithTimeout(absl::Seconds(5))) return;
  if (!has_reported.test_and_set()) {
    absl::FPrintF(stderr, "Stopped by a signal before all ranks had joined.\n");
  }
  _exit(kResumable);
}

absl::StatusOr<World> Join(const Request& request, const Rendezvous& place, Attempt& attempt,
                           FailureWatch& watch) {
  if (place.world_size == 1) return World::Join(place, request.world);
  absl::Notification joined;
  const std::jthread listener([&] { ObeyStopUntil(joined, attempt.has_reported); });
  const absl::Cleanup dismiss = [&] { joined.Notify(); };
  TESSERA_ASSIGN_OR_RETURN(const Store store, request.line.hosts
                                                  ? ConnectAfresh(request, place, attempt)
                                                  : place.Connect(request.world.timeout));
  watch.Start(store);
  return World::Join(store, place, request.world);
}

void SetUpProcess(const Request& request, const World& world) {
  // When NCCL times out, its watchdog's log is the only report.
  if (world.device().is_cuda()) {
    FLAGS_caffe2_log_level = std::min(FLAGS_caffe2_log_level, c10::GLOG_ERROR);
    // Otherwise NCCL would listen on every network interface.
    if (world.num_hosts() == 1) setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
    // Only then does NCCL promise that communicators which are launched in one order cannot
    // deadlock.
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
    PinGpuArithmetic(request.config.config().deterministic());
  }
  DropGlooChatter();
  UseThreads(world.threads_per_rank());
  PrintOnQuit([rank = world.rank(), history = world.history()] {
    return absl::StrCat("Rank ", rank, "'s latest collectives:\n",
                        history ? history->ToString() : "");
  });
  UseArenaForTensors();
  EnableSavedTensorHooks();
}

absl::Status RunCommand(const Request& request, World& world,
                        const std::function<void(const std::string&)>& fail) {
  TESSERA_RETURN_IF_ERROR(CheckSameOnAll(world.Everyone(Channel::kHost), request.Facts()));
  Console console(world.rank());
  const StallWatch stall_watch(request.world.timeout, world.history(), fail);
  const Invocation call{{request.config, request.registry, world, console}, request.line};
  if (request.line.calibrate) return PrintCalibration(call);
  if (request.line.command == Command::kCheck) return Check(call);
  if (request.line.command == Command::kEval) return Eval(call);
  if (request.line.command == Command::kGenerate) return Generate(call);
  if (request.line.command == Command::kPredict) return Predict(call);
  if (request.line.command == Command::kExport) return Export(call);
  return request.line.command == Command::kVerify ? Verify(call) : Train(call);
}

}  // namespace

int RunRank(const Request& request, const Rendezvous& place, Attempt& attempt) {
  FailureWatch watch(place, attempt.has_reported);
  // Peers must not see the World end before this rank has reported why.
  std::optional<World> world;
  bool has_succeeded = false;
  const auto fail = [&](const std::string& failure) {
    watch.Fail(absl::StrCat("Rank ", place.rank, ": ", failure), kFailed);
  };
  const auto run = [&] {
    absl::StatusOr<World> joined = Join(request, place, attempt, watch);
    if (!joined.ok()) {
      watch.Fail(std::string(request.config.Locate(joined.status()).message()),
                 ExitStatus(joined.status()));
    }
    world = *std::move(joined);
    watch.Follow(world->history());
    SetUpProcess(request, *world);
    const absl::Status status = RunCommand(request, *world, fail);
    if (!status.ok()) LogError(status.message());
    if (place.rank == 0 && !status.ok()) {
      PrintError(status);
      if (!absl::IsCancelled(status)) attempt.has_reported.test_and_set();
    }
    world->Leave();
    has_succeeded = status.ok();
    return ExitStatus(status);
  };
  const int status = Guarded(run, fail);
  if (has_succeeded && status != 0) attempt.has_finished.test_and_set();
  return status;
}

}  // namespace tessera
