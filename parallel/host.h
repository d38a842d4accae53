// Describes the machine that a rank runs on: its identity, cores and GPUs.
#pragma once

#include <string>
#include <vector>

namespace tessera {

// What a process sees of CUDA. Versions are 1000 * major + 10 * minor, and 0 for none.
struct CudaFacts {
  int build_version = 0;
  int driver_version = 0;
  std::vector<std::string> gpus;  // The GPUs' unique ids, by this process's device index.
  std::string error;              // Why the search for GPUs failed, if it did.

  bool operator==(const CudaFacts&) const = default;
};

struct Host {
  // Equal for ranks that share a running kernel, a host name, a user, a network namespace and a PID
  // namespace, and so can reach each other through loopback and shared memory.
  std::string id;
  // Equal for the ranks of a host that have the same CPU affinity.
  std::string core_set;
  // The number of cores in that set, or the container's CPU quota if that is less.
  int cores = 1;
  CudaFacts cuda;
  int local_rank = 0;  // See Rendezvous::local_rank.

  // Leaves `cuda` empty, because probing for GPUs initializes the driver.
  static Host OfThisProcess();

  std::string ToString() const;
  static Host Parse(const std::string& text);
  bool operator==(const Host&) const = default;
};

}  // namespace tessera
