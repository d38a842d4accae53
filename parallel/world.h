// A World is one rank's view of a job: its rank, its device, and the Groups that it communicates
// on.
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
#include "parallel/roster.h"
#include "parallel/world_options.h"

namespace tessera {

// Replaces the GPU and the backend that carries GPU tensors, for tests and benchmarks.
struct StandIn {
  std::optional<at::Device> device;
  // Called for every group, even of one rank.
  std::function<std::shared_ptr<Backend>(const c10::intrusive_ptr<c10d::Store>&, const Membership&,
                                         at::Device)>
      connect;
};

// Chooses which communicator a group uses. A communicator runs its calls one after another. Groups
// with the same ranks share a communicator if they are on the same channel, so groups whose calls
// must overlap need different channels.
enum class Channel : uint8_t {
  kOwn,         // Not shared with any group of a different name.
  kForeground,  // Activations, and all else that the next computation waits for.
  kShards,      // The all-gathers of data parallelism.
  kReplicas,    // The all-reduces of data parallelism.
  kGradients,   // Its reduce-scatters.
  kHost,        // As kOwn, for CPU tensors. It has no NCCL communicator, and stages GPU tensors.
};

class World {
 public:
  // A job of one rank, on the CPU.
  World();
  World(World&&) = default;
  World& operator=(World&&) = default;

  // These block until all ranks have joined. FromEnvironment returns a job of one rank if there is
  // no launcher. If the rank gets a GPU, that becomes the calling thread's current device. Ranks
  // that are threads of one process can use the last overload, with a c10d::HashStore.
  static absl::StatusOr<World> FromEnvironment(const WorldOptions& options = {});
  static absl::StatusOr<World> Join(const Rendezvous& place, const WorldOptions& options = {});
  static absl::StatusOr<World> Join(c10::intrusive_ptr<c10d::Store> store, const Rendezvous& place,
                                    const WorldOptions& options);
  static absl::StatusOr<World> Join(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                    const WorldOptions& options = {},
                                    Host host = Host::OfThisProcess(), StandIn stand_in = {});

  // Simulated returns one rank of a job whose other ranks do not exist, on the meta device.
  // `connect` supplies each group's backend, which stands in for the missing ranks.
  using Connector = std::function<std::shared_ptr<Backend>(const Membership&)>;
  static World Simulated(int rank, int size, int ranks_per_host, Connector connect);

  // Returns a separate job that consists of this rank alone, on the same device.
  World Alone() const;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(roster_.hosts.size()); }
  int num_hosts() const;
  // Returns the index of each rank's host. Hosts are numbered in the order of their lowest ranks.
  const std::vector<int>& HostNumbers() const { return roster_.hosts; }

  // The device that this rank computes on. Groups accept tensors on this device and on the CPU.
  at::Device device() const { return device_; }

  // This rank's share of the cores that it may use, and at least 1.
  int threads_per_rank() const;

  // Returns the group of `ranks`, in that order, which must include this rank. The first request is
  // a collective: all members must make it, and ranks that share several groups must request them
  // in the same order. A repeated request reuses the connection.
  Group GroupOf(const std::string& name, const std::vector<int>& ranks,
                Channel channel = Channel::kOwn);
  // Returns this rank's group along the mesh's `axes`, as GroupOf does. The group is named after
  // the axes that have more than one rank.
  Group GroupAlong(const Mesh& mesh, const Mesh::AxisNames& axes, Channel channel = Channel::kOwn);
  // The first request decides the channel.
  Group Everyone(Channel channel = Channel::kForeground);

  // Names the backends of the groups made so far, such as "shared memory and Gloo".
  std::string DescribeBackends() const;

  // This rank's most recent collectives. Null in a job that has no other ranks.
  std::shared_ptr<const CallHistory> history() const { return history_; }

  // Waits until every rank has called Leave, so that no rank exits while a peer still needs it.
  // Then shuts NCCL down cleanly; without Leave, the destructor aborts NCCL.
  void Leave();

 private:
  bool HasDeviceBackend() const { return roster_.nccl || stand_in_.connect; }
  std::shared_ptr<Backend> Connect(const std::string& key, const Membership& membership,
                                   Channel channel);
  std::shared_ptr<Backend> ConnectHosts(const c10::intrusive_ptr<c10d::Store>& store,
                                        const Membership& membership);

  c10::intrusive_ptr<c10d::Store> store_;  // May be null in a job of one rank.
  WorldOptions options_;
  int rank_ = 0;
  int cores_ = 1;
  Roster roster_;
  std::map<std::string, std::shared_ptr<Backend>> communicators_;  // By their key in the store.
  std::optional<Group> everyone_;
  at::Device device_ = at::kCPU;
  StandIn stand_in_;
  Connector simulated_;
  std::shared_ptr<CallHistory> history_;
  std::vector<std::shared_ptr<Backend>> backends_;  // In the order in which they were made.
  bool uses_shared_memory_ = false;
  bool uses_gloo_ = false;
};

}  // namespace tessera
