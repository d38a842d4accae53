#include "trainer/data_parallel/options.h"

#include <vector>

namespace tessera {

DataParallelGroups DataParallelGroups::Of(World& world, const Layout& layout,
                                          std::optional<Layout::Module> module,
                                          const std::set<int>& pipeline_ranks) {
  using Axes = Mesh::AxisNames;
  const Mesh& mesh = module ? layout.mesh(*module) : layout.mesh();
  const std::string prefix = module ? Layout::NameOf(*module) + "/" : "";
  const auto along = [&](const std::string& name, const Axes& axes, Channel channel) {
    return world.GroupOf(prefix + name, mesh.GroupOf(world.rank(), axes), channel);
  };
  const auto across_stages = [&](const std::string& name, const Axes& axes, Channel channel) {
    if (pipeline_ranks.empty()) return along(name, axes, channel);
    const std::vector<int> peers = mesh.GroupOf(world.rank(), {Layout::kPipeline});
    std::vector<int> ranks;
    for (const int stage : pipeline_ranks) {
      for (const int rank : mesh.GroupOf(peers.at(stage), axes)) ranks.push_back(rank);
    }
    return world.GroupOf(prefix + name + "+tied", ranks, Channel::kReplicas);
  };
  const Axes shards = module ? Axes{Layout::kShard} : layout.ShardAxes();
  const Axes replicas = module ? Axes{Layout::kReplicate} : layout.ReplicaAxes();
  Axes both = replicas;
  both.insert(both.end(), shards.begin(), shards.end());
  return {.shard = along(Layout::kShard, shards, Channel::kShards),
          .replicate = across_stages(Layout::kReplicate, replicas, Channel::kReplicas),
          .model = along("model", {module ? Layout::kExpert : Layout::kAxial, Layout::kTensor},
                         Channel::kForeground),
          .axial = module ? Group() : along(Layout::kAxial, {Layout::kAxial}, Channel::kForeground),
          .data = across_stages("data", both, Channel::kForeground),
          .pipeline = world.GroupAlong(layout.mesh(), {Layout::kPipeline}),
          .scatter = along(Layout::kShard, shards, Channel::kGradients)};
}

}  // namespace tessera
