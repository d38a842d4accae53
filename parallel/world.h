// This rank's place in a job, and the source of its groups.
//
//   World world = World::FromEnvironment().value();  // Under torchrun, or alone.
//   const Mesh mesh = Mesh::Create({{"data", world.size() / 2}, {"tensor", 2}}).value();
//   const Group tensor = world.GroupAlong(mesh, {"tensor"});
//   ...
//   world.Leave();
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "parallel/group.h"
#include "parallel/host.h"
#include "parallel/mesh.h"
#include "parallel/rendezvous.h"

namespace tessera {

enum class BackendKind : uint8_t {
  kAuto,          // Shared memory for a group that can use it, and otherwise Gloo.
  kSharedMemory,  // It is an error if a group cannot use it.
  kGloo,
};

struct WorldOptions {
  BackendKind backend = BackendKind::kAuto;
  // Makes a missed Wait, an early free or a mismatched call fail for certain. It is slow.
  bool checked = false;
  // For joining, and for any wait in a collective on any group.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

class World {
 public:
  // A job of one rank.
  World();
  World(World&&) = default;
  World& operator=(World&&) = default;

  // These wait for all ranks to join. The first gives a job of one rank if there is no launcher.
  // Ranks that are threads of one process can use the last with a c10d::HashStore.
  static absl::StatusOr<World> FromEnvironment(const WorldOptions& options = {});
  static absl::StatusOr<World> Join(const Rendezvous& place, const WorldOptions& options = {});
  static absl::StatusOr<World> Join(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                    const WorldOptions& options = {},
                                    const Host& host = Host::OfThisProcess());

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  int num_hosts() const;

  // This rank's share of the cores that it may use, and at least 1.
  int threads_per_rank() const;

  // The group of these ranks, in this order, which must include this one. Its members must all ask
  // for it, and for any groups that they share in the same order. Asking again is free.
  Group GroupOf(const std::string& name, const std::vector<int>& ranks);
  Group GroupAlong(const Mesh& mesh, const Mesh::AxisNames& axes);
  Group Everyone();

  // What carries the groups made so far, such as "shared memory and Gloo".
  std::string DescribeBackends() const;

  // Waits until every rank has called it, so that none ends while a peer still needs it.
  void Leave();

 private:
  int RanksOnOwnCores() const;
  std::shared_ptr<Backend> Connect(const Membership& membership);

  c10::intrusive_ptr<c10d::Store> store_;  // Null in a job of one rank.
  WorldOptions options_;
  int rank_ = 0;
  std::vector<Host> hosts_;  // By rank.
  std::map<std::pair<std::string, std::vector<int>>, Group> groups_;
  bool uses_shared_memory_ = false;
  bool uses_gloo_ = false;
};

}  // namespace tessera
