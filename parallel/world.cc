#include "parallel/world.h"

#include <algorithm>
#include <numeric>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "parallel/backends/by_device.h"
#include "parallel/backends/checked.h"
#include "parallel/backends/gloo.h"
#include "parallel/backends/shared_memory.h"
#include "parallel/backends/threaded.h"
#include "parallel/call_history.h"
#include "parallel/cuda/nccl.h"
#include "parallel/cuda/runtime.h"
#include "parallel/status.h"

namespace tessera {

World::World() : cores_(Host::OfThisProcess().cores) {}

absl::StatusOr<World> World::FromEnvironment(const WorldOptions& options) {
  TESSERA_ASSIGN_OR_RETURN(const std::optional<Rendezvous> place, Rendezvous::FromEnvironment());
  return Join(place.value_or(Rendezvous()), options);
}

absl::StatusOr<World> World::Join(const Rendezvous& place, const WorldOptions& options) {
  if (place.world_size == 1) return Join(c10::make_intrusive<c10d::HashStore>(), 0, 1, options);
  TESSERA_ASSIGN_OR_RETURN(auto store, place.Connect(options.timeout));
  return Join(std::move(store), place, options);
}

absl::StatusOr<World> World::Join(c10::intrusive_ptr<c10d::Store> store, const Rendezvous& place,
                                  const WorldOptions& options) {
  Host host = Host::OfThisProcess();
  host.local_rank = place.local_rank;
  return Join(std::move(store), place.rank, place.world_size, options, std::move(host));
}

absl::StatusOr<World> World::Join(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                  const WorldOptions& options, Host host, StandIn stand_in) {
  if (rank < 0 || rank >= size) {
    return BadInput("A job of ", size, " ranks has no rank ", rank, ".");
  }
  store->setTimeout(options.timeout);
  if (options.device != DeviceKind::kCpu) host.cuda = cuda::Probe();
  World world;
  TESSERA_ASSIGN_OR_RETURN(world.roster_, Roster::Join(*store, rank, size, host, options));
  if (const std::optional<int> gpu = world.roster_.gpu) {
    world.device_ = at::Device(at::kCUDA, static_cast<at::DeviceIndex>(*gpu));
    cuda::Bind(world.device_);
  }
  world.device_ = stand_in.device.value_or(world.device_);
  world.cores_ = host.cores;
  world.stand_in_ = std::move(stand_in);
  world.store_ = std::move(store);
  world.options_ = options;
  if (size > 1) world.history_ = std::make_shared<CallHistory>();
  world.rank_ = rank;
  return world;
}

World World::Simulated(int rank, int size, int ranks_per_host, Connector connect) {
  TORCH_CHECK(rank >= 0 && rank < size && ranks_per_host > 0, "A job of ", size,
              " ranks has no rank ", rank);
  World world;
  world.roster_.hosts.resize(size);
  for (int i = 0; i < size; ++i) world.roster_.hosts[i] = i / ranks_per_host;
  world.rank_ = rank;
  world.device_ = at::kMeta;
  world.simulated_ = std::move(connect);
  return world;
}

World World::Alone() const {
  World alone;
  alone.device_ = device_;
  return alone;
}

int World::num_hosts() const { return std::ranges::max(roster_.hosts) + 1; }

int World::threads_per_rank() const { return std::max(1, cores_ / roster_.ranks_on_own_cores); }

Group World::GroupOf(const std::string& name, const std::vector<int>& ranks, Channel channel) {
  std::vector<int> sorted = ranks;
  std::ranges::sort(sorted);
  TORCH_CHECK(std::ranges::binary_search(sorted, rank_) && sorted.front() >= 0 &&
                  sorted.back() < size() && std::ranges::adjacent_find(sorted) == sorted.end(),
              "Group ", name, " must have distinct ranks below ", size(), " with ", rank_,
              " among them, but has ", absl::StrJoin(ranks, ", "));
  const Membership membership{
      .name = name,
      .ranks = ranks,
      .index = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin()),
      .timeout = options_.timeout,
      .history = history_};
  if (ranks.size() == 1 && !stand_in_.connect) return {membership, nullptr};
  const std::string key =
      absl::StrCat(channel, "/", channel == Channel::kOwn || channel == Channel::kHost ? name : "",
                   "/", membership.Fingerprint());
  std::shared_ptr<Backend>& backend = communicators_[key];
  if (!backend) backend = backends_.emplace_back(Connect(key, membership, channel));
  return {membership, backend};
}

Group World::GroupAlong(const Mesh& mesh, const Mesh::AxisNames& axes, Channel channel) {
  Mesh::AxisNames wide = axes;
  std::erase_if(wide, [&](const std::string& axis) { return mesh.Size({axis}) == 1; });
  return GroupOf(absl::StrJoin(wide.empty() ? axes : wide, "+"), mesh.GroupOf(rank_, axes),
                 channel);
}

Group World::Everyone(Channel channel) {
  if (everyone_) return *everyone_;
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  // Without a backend for the device, there is no communicator to save.
  if (channel == Channel::kHost && !HasDeviceBackend()) channel = Channel::kForeground;
  return everyone_.emplace(GroupOf("world", ranks, channel));
}

std::shared_ptr<Backend> World::Connect(const std::string& key, const Membership& membership,
                                        Channel channel) {
  if (simulated_) return simulated_(membership);
  const auto store = c10::make_intrusive<c10d::PrefixStore>(key, store_);
  std::shared_ptr<Backend> on_host = ConnectHosts(store, membership);
  if (HasDeviceBackend() && channel != Channel::kHost) {
    const auto connect = stand_in_.connect ? stand_in_.connect : cuda::ConnectNccl;
    const auto own_keys = c10::make_intrusive<c10d::PrefixStore>("device", store);
    return SplitByDevice(std::move(on_host), device_, connect(own_keys, membership, device_));
  }
  // The checked backend already copies every tensor to the host, so it needs no staging.
  return device_.is_cpu() || options_.checked ? on_host : ThroughHost(on_host);
}

std::shared_ptr<Backend> World::ConnectHosts(const c10::intrusive_ptr<c10d::Store>& store,
                                             const Membership& membership) {
  const bool one_host = std::ranges::all_of(
      membership.ranks, [&](int rank) { return roster_.hosts[rank] == roster_.hosts[rank_]; });

  absl::StatusOr<std::unique_ptr<Transport>> transport =
      absl::UnavailableError("Its ranks are on different hosts.");
  if (one_host && options_.backend != BackendKind::kGloo) {
    const bool spin = roster_.ranks_on_own_cores <= cores_;
    transport = ConnectSharedMemory(*store, membership, spin);
  }
  if (transport.ok()) {
    uses_shared_memory_ = true;
  } else {
    TORCH_CHECK(options_.backend != BackendKind::kSharedMemory, "Group \"", membership.name,
                "\" cannot use the shared-memory backend. ", transport.status().message());
    const bool is_large = membership.size() > options_.max_mesh_ranks;
    const GlooDevice device{one_host, /*is_shared=*/size() > options_.max_mesh_ranks};
    transport = (is_large ? ConnectGlooSparsely : ConnectGloo)(store, membership, device);
    uses_gloo_ = true;
  }
  return options_.checked ? MakeCheckedBackend(*std::move(transport), membership)
                          : MakeThreadedBackend(*std::move(transport), membership);
}

std::string World::DescribeBackends() const {
  std::vector<std::string_view> names;
  if (uses_shared_memory_) names.emplace_back("shared memory");
  if (uses_gloo_) names.emplace_back("Gloo");
  if (names.empty()) return "no communication";
  if (roster_.nccl) return "NCCL";
  return absl::StrCat(absl::StrJoin(names, " and "), device_.is_cpu() ? "" : " through the host",
                      options_.checked ? ", checked" : "");
}

void World::Leave() {
  Everyone().Barrier();
  for (const std::shared_ptr<Backend>& backend : backends_) backend->Close();
}

}  // namespace tessera
