// The backends and devices on which the conformance suite and the layout sweep run. The test bodies
// are the same everywhere: each test binary defines Platforms() to say where they run.
#pragma once

#include <chrono>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "tests/support/ranks.h"

namespace tessera {

struct Platform {
  // A platform whose ranks are threads of the test's process.
  static Platform OfThreads(std::string name, const WorldOptions& options, StandIn stand_in = {});

  void Run(int ranks, const RankBody& body) const { run(ranks, kTestTimeout, body); }

  std::string name;
  std::function<void(int ranks, std::chrono::milliseconds timeout, const RankBody&)> run;
  int max_ranks = 16;
  int min_ranks_in_sweep = 1;   // Smaller layouts are covered by another test target.
  int max_ranks_in_sweep = 16;  // Larger layouts run only with TESSERA_SOAK=1.
  bool shares_memory = true;    // Whether ranks see the test's variables.
  bool is_slow = false;         // If true, the longest tests are skipped.
  bool runs_fast_path = false;  // Whether to run the tests of tests/gpu, which need a GPU.
  bool is_fake = false;
  int option_draws = 8;  // Random combinations of options.
  int mesh_draws = 4;    // Random layouts over all axes.
  // Set on platforms where a step must not synchronize with the device. After forbid_waits(true),
  // synchronizing throws.
  std::function<void(bool)> forbid_waits;
};

inline void PrintTo(const Platform& platform, std::ostream* stream) { *stream << platform.name; }

std::vector<Platform> Platforms();

}  // namespace tessera
