// Process-wide settings that the trainer makes. None of Tessera's libraries changes them by itself.
#pragma once

#include <functional>
#include <string>

namespace tessera {

// Opens /dev/null on any of stdin, stdout and stderr that is closed. Otherwise the next file to be
// opened would get that descriptor, and with it the text meant for the stream.
void FillClosedStreams();

// Sets libtorch's number of intra-op threads to `most`, or to OMP_NUM_THREADS if that is lower.
void UseThreads(int most);

// Disables TF32 and matmul reductions in less than float32, whatever the environment says. Call it
// before the first matmul. If `deterministic`, libtorch uses only algorithms that are reproducible
// bit for bit.
void PinGpuArithmetic(bool deterministic);

// From now on, SIGQUIT prints what `describe` returns to stderr, and the process keeps running.
// `describe` is called on another thread.
void PrintOnQuit(std::function<std::string()> describe);

// From now on, std::cout drops the lines that Gloo logs when it connects.
void DropGlooChatter();

}  // namespace tessera
