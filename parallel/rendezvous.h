// How the ranks of a job find each other: through a key-value store that one process serves.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/status/statusor.h"

namespace tessera {

struct Rendezvous {
  enum class Launcher : uint8_t { kOther, kTorchrun, kMpirun };

  int rank = 0;
  int world_size = 1;
  std::string host = "127.0.0.1";  // The store's address.
  int port = 0;
  bool launcher_serves_store = false;  // If not, rank 0 does.
  // Prefixes the keys, to tell apart the jobs that use one store.
  std::string attempt;
  int local_rank = 0;  // Among the ranks of its machine, as the launcher counts them.
  Launcher launcher = Launcher::kOther;

  // Reads the environment variables of torchrun, mpirun or srun. Returns nullopt if there are none.
  static absl::StatusOr<std::optional<Rendezvous>> FromEnvironment();

  bool serves_store() const { return rank == 0 && !launcher_serves_store; }

  // Connects to the store, after starting it if this rank serves it. torchrun keeps its store over
  // restarts, so there it also waits for all ranks, to agree with them on keys that are unused.
  absl::StatusOr<c10::intrusive_ptr<c10d::Store>> Connect(std::chrono::milliseconds timeout) const;
};

// A socket on the loopback, for a store that other hosts cannot reach.
struct LoopbackListener {
  int fd = -1;
  int port = 0;

  // Listens on a free port of 127.0.0.1.
  static absl::StatusOr<LoopbackListener> Open();

  // Starts a store's server, which takes ownership of the socket and runs until the returned store
  // is destroyed.
  c10::intrusive_ptr<c10d::Store> Serve(std::chrono::milliseconds timeout) const;
};

}  // namespace tessera
