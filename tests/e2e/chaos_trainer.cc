// The trainer, but one of its ranks stops itself at a chosen point, once. chaos_test.cc then does
// the harm.
//
// FAULT is "LOCAL_RANK PHASE STEPS COUNT". After so many steps, the rank stops before that many-th
// tensor operation of the phase. In the phase "start", the count is of milliseconds. Before it
// stops, it writes its process id to the file "fault". The run's folder must be "out".
#include <ATen/record_function.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>
#include <string>
#include <thread>

#include "parallel/timeline.h"
#include "trainer/trainer_main.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

struct Fault {
  int forks_left = -1;
  std::string phase;
  std::atomic<int> steps_left = 0;
  std::atomic<int> count_left = 0;
  std::atomic_flag has_struck;
} fault;

void Strike() {
  if (fault.has_struck.test_and_set()) return;
  std::ofstream("fault") << getpid() << '\n';
  raise(SIGSTOP);
}

bool IsSaving() {
  std::error_code error;
  for (fs::directory_iterator entry("out/checkpoints", error); entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().extension() == ".partial") return true;
  }
  return false;
}

std::unique_ptr<at::ObserverContext> BeforeOperation(const at::RecordFunction& /*operation*/) {
  if (fault.has_struck.test()) return nullptr;
  const std::string& path = Span::Path();
  thread_local bool was_updating = false;
  if (std::exchange(was_updating, path == "optimizer") && !was_updating) --fault.steps_left;
  if (fault.phase == "start") {
    if (!path.empty()) Strike();  // The start took less time than was chosen.
  } else if (fault.steps_left <= 0 &&
             (fault.phase == "save" ? IsSaving() : path.starts_with(fault.phase)) &&
             --fault.count_left <= 0) {
    Strike();
  }
  return nullptr;
}

void InNewRank() {
  if (fault.forks_left != 0) return;
  at::addGlobalCallback(at::RecordFunctionCallback(BeforeOperation));
  if (fault.phase != "start") return;
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::milliseconds(fault.count_left));
    Strike();
  }).detach();
}

void PlanFault() {
  const char* const text = std::getenv("FAULT");
  if (text == nullptr) return;
  int steps = 0;
  int count = 0;
  std::istringstream(text) >> fault.forks_left >> fault.phase >> steps >> count;
  fault.steps_left = steps;
  fault.count_left = count;
  pthread_atfork(nullptr, [] { --fault.forks_left; }, InNewRank);
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  tessera::PlanFault();
  return tessera::TrainerMain(argc, argv);
}
