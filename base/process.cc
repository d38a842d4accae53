#include "base/process.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <fcntl.h>
#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace tessera {
namespace {

sem_t quits;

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
  // LLVM's OpenMP runtime has now created this file, to detect a second copy of itself. The runtime
  // would delete the file only on an orderly exit.
  unlink(absl::StrCat("/dev/shm/__KMP_REGISTERED_LIB_", getpid(), "_", getuid()).c_str());
}

void PinGpuArithmetic(bool deterministic) {
  unsetenv("NVIDIA_TF32_OVERRIDE");
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(false);
  context.setAllowTF32CuDNN(false);
  context.setAllowBF16ReductionCuBLAS(false);
  context.setAllowFP16ReductionCuBLAS(false);
  context.setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
  context.setDeterministicFillUninitializedMemory(false);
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

void DropGlooChatter() {
  class Filter : public std::streambuf {
    int_type overflow(int_type letter) override {
      constexpr std::string_view kChatter = "[Gloo]";
      thread_local std::string line;  // What is held back, because it may begin such a line.
      line += traits_type::to_char_type(letter);
      const bool is_chatter = line.starts_with(kChatter);
      if (is_chatter ? letter != '\n' : kChatter.starts_with(line)) return letter;
      if (!is_chatter) real_->sputn(line.data(), std::ssize(line));
      line.clear();
      return letter;
    }
    int sync() override { return real_->pubsync(); }

    std::streambuf* real_ = std::cout.rdbuf();
  };
  std::cout.rdbuf(new Filter);
}

}  // namespace tessera
