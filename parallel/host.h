// Where a rank runs.
#pragma once

#include <string>
#include <vector>

namespace tessera {

// What a process sees of CUDA. Versions are 1000 * major + 10 * minor, and 0 for none.
struct CudaFacts {
  int build_version = 0;
  int driver_version = 0;
  std::vector<std::string> gpus;  // Their unique ids, in this process's order.
  std::string error;              // Why it could not look for GPUs.

  bool operator==(const CudaFacts&) const = default;
};

struct Host {
  // Equal for ranks that share a kernel, a name, a user, a network and a process table, and so can
  // reach each other through loopback and shared memory.
  std::string id;
  // Equal for the ranks of a host that are allowed the same cores.
  std::string core_set;
  // How many those are, or the container's CPU quota if that is less.
  int cores = 1;
  CudaFacts cuda;

  // Without `cuda`, as looking starts the driver.
  static Host OfThisProcess();

  std::string ToString() const;
  static Host Parse(const std::string& text);
  bool operator==(const Host&) const = default;
};

}  // namespace tessera
