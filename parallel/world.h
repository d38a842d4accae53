// This rank's place in a job, and the source of its groups.
//
//   World world = World::FromEnvironment().value();  // Under a launcher, or alone.
//   const Mesh mesh = Mesh::Create({{"data", world.size() / 2}, {"tensor", 2}}).value();
//   const Group tensor = world.GroupAlong(mesh, {"tensor"});
//   ...
//   world.Leave();
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/group.h"
#include "parallel/host.h"
#include "parallel/mesh.h"
#include "parallel/rendezvous.h"
#include "parallel/world_options.h"

namespace tessera {

// Takes the place of the GPU and of what carries its tensors, for tests and benchmarks.
struct StandIn {
  std::optional<at::Device> device;
  // Called for every group, even of one rank.
  std::function<std::shared_ptr<Backend>(const c10::intrusive_ptr<c10d::Store>&, const Membership&,
                                         at::Device)>
      connect;
};

// A communicator runs its calls one after another. Groups with the same ranks share one if they are
// on the same channel, and groups whose calls must overlap are on different ones.
enum class Channel : uint8_t {
  kOwn,         // Shared with no group of another name.
  kForeground,  // Activations, and all else that the next computation waits for.
  kShards,      // The gathers and reduce-scatters of data parallelism.
  kReplicas,    // Its all-reduces.
};

class World {
 public:
  // A job of one rank, on the CPU.
  World();
  World(World&&) = default;
  World& operator=(World&&) = default;

  // These wait for all ranks to join. The first gives a job of one rank if there is no launcher.
  // A rank that gets a GPU has it as the calling thread's current device.
  // Ranks that are threads of one process can use the last with a c10d::HashStore.
  static absl::StatusOr<World> FromEnvironment(const WorldOptions& options = {});
  static absl::StatusOr<World> Join(const Rendezvous& place, const WorldOptions& options = {});
  static absl::StatusOr<World> Join(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                    const WorldOptions& options = {},
                                    Host host = Host::OfThisProcess(), StandIn stand_in = {});

  // One rank of a job whose others do not exist, on the meta device. `connect` answers for them.
  using Connector = std::function<std::shared_ptr<Backend>(const Membership&)>;
  static World Simulated(int rank, int size, int ranks_per_host, Connector connect);

  // A job of just this rank, on its device.
  World Alone() const;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  int num_hosts() const;
  // For each rank the number of its host, in the order of their first ranks.
  std::vector<int> HostNumbers() const;

  // Groups carry tensors that are there, and CPU tensors.
  at::Device device() const { return device_; }

  // This rank's share of the cores that it may use, and at least 1.
  int threads_per_rank() const;

  // The group of these ranks, in this order, which must include this one. Its members must all ask
  // for it, and for any groups that they share in the same order. Asking again is free.
  Group GroupOf(const std::string& name, const std::vector<int>& ranks,
                Channel channel = Channel::kOwn);
  // It is named after those of the axes that have more than one rank.
  Group GroupAlong(const Mesh& mesh, const Mesh::AxisNames& axes, Channel channel = Channel::kOwn);
  Group Everyone();

  // What carries the groups made so far, such as "shared memory and Gloo".
  std::string DescribeBackends() const;

  // Its latest collectives. It is null in a job that has no other ranks.
  std::shared_ptr<const CallHistory> history() const { return history_; }

  // Waits until every rank has called it, so that none ends while a peer still needs it. It then
  // shuts NCCL down, which the destructor would abort.
  void Leave();

 private:
  int RanksOnOwnCores() const;
  std::shared_ptr<Backend> Connect(const std::string& key, const Membership& membership);
  std::shared_ptr<Backend> ConnectHosts(const c10::intrusive_ptr<c10d::Store>& store,
                                        const Membership& membership);

  c10::intrusive_ptr<c10d::Store> store_;  // May be null in a job of one rank.
  WorldOptions options_;
  int rank_ = 0;
  std::vector<Host> hosts_;                                        // By rank.
  std::map<std::string, std::shared_ptr<Backend>> communicators_;  // By their key in the store.
  std::optional<Group> everyone_;
  at::Device device_ = at::kCPU;
  StandIn stand_in_;
  Connector simulated_;
  std::shared_ptr<CallHistory> history_;
  bool nccl_ = false;
  std::vector<std::shared_ptr<Backend>> backends_;  // In the order in which they were made.
  bool uses_shared_memory_ = false;
  bool uses_gloo_ = false;
};

}  // namespace tessera
