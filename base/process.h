// What the trainer changes about its whole process. No library does any of this by itself.
#pragma once

#include <functional>
#include <sstream>
#include <string>

namespace tessera {

// Or the next file that is opened would get the number of a closed stream, and its text.
void FillClosedStreams();

// So many, or as many as OMP_NUM_THREADS allows.
void UseThreads(int most);

// Rules out TF32 and sums in less than float32, whatever the environment says. Call it before the
// first matmul. If `deterministic`, libtorch takes only algorithms that repeat bit for bit.
void PinGpuArithmetic(bool deterministic);

// From now on SIGQUIT prints what `describe` gives, on another thread, and the process goes on.
void PrintOnQuit(std::function<std::string()> describe);

// While it lives, takes the lines that Gloo prints as a group connects out of std::cout.
class WithoutGlooChatter {
 public:
  WithoutGlooChatter();
  WithoutGlooChatter(const WithoutGlooChatter&) = delete;
  WithoutGlooChatter& operator=(const WithoutGlooChatter&) = delete;
  ~WithoutGlooChatter();

 private:
  std::stringstream held_;
  std::streambuf* real_;
};

}  // namespace tessera
