#include "trainer/base/process.h"

#include <ATen/Parallel.h>
#include <fcntl.h>
#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace tessera {
namespace {

int bus_error_status = 1;
sem_t quits;

// Empty if no file is mapped there.
std::string FileAt(uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::istringstream(line) >> std::hex >> begin >> dash >> end;
    const size_t name = line.find('/');
    if (begin <= address && address < end && name != std::string::npos) return line.substr(name);
  }
  return "";
}

// The signal comes from a read of the thread's own, which holds no lock of the C library.
void OnBusError(int signal, siginfo_t* info, void* /*context*/) {
  const std::string file =
      info->si_code > 0 ? FileAt(reinterpret_cast<uintptr_t>(info->si_addr)) : "";
  if (file.empty() || file.starts_with("/memfd:")) {
    raise(signal);  // The handler has been reset.
    return;
  }
  dprintf(STDERR_FILENO,
          "Cannot read %s any more: it has shrunk since the run began, or its disk has failed.\n",
          file.c_str());
  _exit(bus_error_status);
}

}  // namespace

void FillClosedStreams() {
  int fd = 0;
  do {
    fd = open("/dev/null", O_RDWR);
  } while (fd >= 0 && fd <= STDERR_FILENO);
  if (fd >= 0) close(fd);
}

void UseThreads(int most) {
  const char* const text = std::getenv("OMP_NUM_THREADS");
  int limit = 0;
  const bool is_limited = text != nullptr && absl::SimpleAtoi(text, &limit) && limit > 0;
  at::set_num_threads(is_limited ? std::min(limit, most) : most);
  // LLVM's OpenMP has now made this file, to notice a second copy of itself. It would delete it
  // only on an orderly exit.
  unlink(absl::StrCat("/dev/shm/__KMP_REGISTERED_LIB_", getpid(), "_", getuid()).c_str());
}

void ExplainBusErrors(int exit_status) {
  bus_error_status = exit_status;
  struct sigaction action{};
  action.sa_sigaction = OnBusError;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  sigaction(SIGBUS, &action, nullptr);
}

void PrintOnQuit(std::function<std::string()> describe) {
  sem_init(&quits, /*pshared=*/0, 0);
  std::thread([describe = std::move(describe)] {
    while (true) {
      if (sem_wait(&quits) == 0) dprintf(STDERR_FILENO, "%s", describe().c_str());
    }
  }).detach();
  struct sigaction action{};
  action.sa_handler = [](int) { sem_post(&quits); };
  action.sa_flags = SA_RESTART;
  sigaction(SIGQUIT, &action, nullptr);
}

WithoutGlooChatter::WithoutGlooChatter() : real_(std::cout.rdbuf(held_.rdbuf())) {}

WithoutGlooChatter::~WithoutGlooChatter() {
  std::cout.rdbuf(real_);
  for (std::string line; std::getline(held_, line);) {
    if (!line.starts_with("[Gloo]")) std::cout << line << '\n';
  }
}

}  // namespace tessera
