// The whole trainer, for a binary of your own.
//
//   int main(int argc, char** argv) { return tessera::TrainerMain(argc, argv, MyRegistry()); }
#pragma once

#include "trainer/registry.h"

namespace tessera {

// Runs the command line, and returns the exit status. Tessera's own models, sources and optimizers
// are added to the registry.
//
// It takes the process over: it forks, so no thread may be running yet, and it sets the working
// folder, signal handlers, the allocator of CPU tensors, the autograd engine, the number of threads
// and the level of libtorch's log.
int TrainerMain(int argc, char** argv, Registry registry = {});

}  // namespace tessera
