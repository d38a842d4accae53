// Where a rank runs.
#pragma once

#include <string>

namespace tessera {

struct Host {
  // Equal for ranks that share a kernel, a name, a user, a network and a process table, and so can
  // reach each other through loopback and shared memory.
  std::string id;
  // Equal for the ranks of a host that are allowed the same cores.
  std::string core_set;
  // How many those are, or the container's CPU quota if that is less.
  int cores = 1;

  static Host OfThisProcess();
};

}  // namespace tessera
