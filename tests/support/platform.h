// Where the conformance suite and the layout sweep run. Their bodies are the same everywhere: the
// program that links them says which platforms there are.
#pragma once

#include <chrono>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "tests/support/ranks.h"

namespace tessera {

struct Platform {
  // Ranks are threads.
  static Platform OfThreads(std::string name, const WorldOptions& options, StandIn stand_in = {});

  void Run(int ranks, const RankBody& body) const { run(ranks, kTestTimeout, body); }

  std::string name;
  std::function<void(int ranks, std::chrono::milliseconds timeout, const RankBody&)> run;
  int max_ranks = 16;
  int min_ranks_in_sweep = 1;   // Smaller layouts are another target's.
  int max_ranks_in_sweep = 16;  // Larger ones are left to the soak.
  bool shares_memory = true;    // Whether ranks see the test's variables.
  bool is_slow = false;         // It is spared the longest tests.
  bool runs_fast_path = false;  // The tests of tests/gpu, for which it needs a GPU.
  bool is_fake = false;
  int option_draws = 8;  // Random combinations of options.
  int mesh_draws = 4;    // Random layouts over all axes.
  // Set where a step must not wait for the device. While it is on, doing so throws.
  std::function<void(bool)> forbid_waits;
};

inline void PrintTo(const Platform& platform, std::ostream* stream) { *stream << platform.name; }

std::vector<Platform> Platforms();

}  // namespace tessera
