#include "trainer/job/layout_settings.h"

#include <optional>
#include <string_view>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using config::Fsdp;

absl::Status AddDegree(Agreed<int>& degree, std::string_view field, bool is_set, int value) {
  return is_set && value != -1 ? degree.Add(value, field, absl::StrCat(value)) : absl::OkStatus();
}

DataParallelKind KindOf(config::DataParallel::Name name) {
  if (name == config::DataParallel::HSDP) return DataParallelKind::kHsdp;
  return name == config::DataParallel::DDP ? DataParallelKind::kDdp : DataParallelKind::kFsdp;
}

DataParallelKind KindOf(Fsdp::ShardingStrategy strategy) {
  if (strategy == Fsdp::FULL_SHARD || strategy == Fsdp::SHARD_GRAD_OP) {
    return DataParallelKind::kFsdp;
  }
  return strategy == Fsdp::NO_SHARD ? DataParallelKind::kDdp : DataParallelKind::kHsdp;
}

absl::StatusOr<DataParallelKind> KindFrom(const config::DataParallel& data, const Fsdp& fsdp) {
  Agreed<DataParallelKind> kind;
  if (data.has_name()) {
    TESSERA_RETURN_IF_ERROR(
        kind.Add(KindOf(data.name()), "data.name", config::DataParallel::Name_Name(data.name())));
  }
  if (fsdp.has_sharding_strategy()) {
    TESSERA_RETURN_IF_ERROR(kind.Add(KindOf(fsdp.sharding_strategy()), "fsdp.sharding_strategy",
                                     Fsdp::ShardingStrategy_Name(fsdp.sharding_strategy())));
  }
  if (fsdp.process_group().empty()) {
    const bool is_hybrid =
        fsdp.has_data_parallel_replicate_degree() || fsdp.data_parallel_shard_degree() > 0;
    return kind.value.value_or(is_hybrid ? DataParallelKind::kHsdp : DataParallelKind::kFsdp);
  }
  // In Composer, the ranks outside a process group hold replicas under any strategy that shards.
  if (kind.value == DataParallelKind::kDdp ||
      (data.has_name() && kind.value == DataParallelKind::kFsdp)) {
    return BadInput("fsdp.process_group chooses shards and replicas, but ", kind.said,
                    ". Leave one of them out.");
  }
  return DataParallelKind::kHsdp;
}

// Takes the degrees from fsdp.process_group. Returns whether the shard axis is outside the replica
// axis.
absl::StatusOr<bool> AddProcessGroup(const std::string& group, Agreed<int>& replicas,
                                     Agreed<int>& shards) {
  constexpr const char* kField = "fsdp.process_group";
  const std::string shown = absl::StrCat("\"", group, "\"");
  if (group == "node" || group == "local_rank_across_nodes") {
    const Agreed<int>& other = shards.value ? shards : replicas;
    if (other.value) {
      return BadInput(kField, " is ", shown, ", which takes the degrees from the hosts, but ",
                      other.said, ". Leave one of them out.");
    }
    return group != "node";
  }
  int count = 1;
  const bool is_strided = group.starts_with("mod");
  if (group != "self" && (!(is_strided || group.starts_with("set")) ||
                          !absl::SimpleAtoi(group.substr(3), &count) || count < 1)) {
    return BadInput(
        kField, " is ", shown,
        ", but must be setK or modK with a number for K, self, node or local_rank_across_nodes.");
  }
  TESSERA_RETURN_IF_ERROR((is_strided ? replicas : shards).Add(count, kField, shown));
  return is_strided;
}

ModuleDegrees DegreesOf(const auto& module) {
  return {module.has_tensor_degree() ? std::optional(module.tensor_degree()) : std::nullopt,
          module.has_data_degree() ? std::optional(module.data_degree()) : std::nullopt};
}

absl::StatusOr<int> RingDegreeOf(const config::ContextParallel& context) {
  const int inside = context.all_to_all_degree();
  if (context.method() != config::ContextParallel::RING) {
    if (inside == 1) return 1;
    return BadInput("context.all_to_all_degree is ", inside,
                    ", but it is only for the method RING.");
  }
  if (inside > 0 && context.degree() % inside == 0) return std::max(1, context.degree() / inside);
  return BadInput("context.all_to_all_degree is ", inside, ", but must divide context.degree (",
                  context.degree(), ").");
}

// Copies the degrees that only one field can set.
void AddOtherDegrees(const config::Parallelism& parallelism, LayoutOptions& options) {
  options.axial_degree = parallelism.axial().degree();
  options.pipeline_degree = parallelism.pipeline().degree();
  options.context_degree = parallelism.context().degree();
  options.expert_degree = parallelism.expert().degree();
  options.o_proj = DegreesOf(parallelism.o_proj());
  options.mlp = DegreesOf(parallelism.mlp());
  options.lm_head = DegreesOf(parallelism.lm_head());
  options.moe = DegreesOf(parallelism.expert());
  options.axis_order.assign(parallelism.axis_order().begin(), parallelism.axis_order().end());
}

}  // namespace

absl::StatusOr<LayoutSettings> LayoutSettings::From(const config::Parallelism& parallelism) {
  const config::DataParallel& data = parallelism.data();
  const Fsdp& fsdp = parallelism.fsdp();
  const config::TensorParallel& tensor = parallelism.tensor();
  if (!fsdp.device_mesh().empty()) {
    return BadInput(
        "fsdp.device_mesh is not taken. For [R, S], write data_parallel_replicate_degree: R "
        "data_parallel_shard_degree: S.");
  }
  Agreed<int> replicas;
  Agreed<int> shards;
  Agreed<int> tensor_degree;
  TESSERA_RETURN_IF_ERROR(
      AddDegree(replicas, "data.num_replicas", data.has_num_replicas(), data.num_replicas()));
  TESSERA_RETURN_IF_ERROR(AddDegree(replicas, "fsdp.data_parallel_replicate_degree",
                                    fsdp.has_data_parallel_replicate_degree(),
                                    fsdp.data_parallel_replicate_degree()));
  TESSERA_RETURN_IF_ERROR(
      AddDegree(shards, "data.shard_degree", data.has_shard_degree(), data.shard_degree()));
  TESSERA_RETURN_IF_ERROR(AddDegree(shards, "fsdp.data_parallel_shard_degree",
                                    fsdp.has_data_parallel_shard_degree(),
                                    fsdp.data_parallel_shard_degree()));
  for (const auto& [field, is_set, value] :
       {std::tuple{"tensor.degree", tensor.has_degree(), tensor.degree()},
        {"tensor.tensor_parallel_degree", tensor.has_tensor_parallel_degree(),
         tensor.tensor_parallel_degree()}}) {
    if (is_set) TESSERA_RETURN_IF_ERROR(tensor_degree.Add(value, field, absl::StrCat(value)));
  }
  LayoutSettings settings;
  LayoutOptions& options = settings.options;
  if (!fsdp.process_group().empty()) {
    TESSERA_ASSIGN_OR_RETURN(options.shards_outermost,
                             AddProcessGroup(fsdp.process_group(), replicas, shards));
  }
  TESSERA_ASSIGN_OR_RETURN(options.data, KindFrom(data, fsdp));
  options.num_replicas = replicas.value;
  options.shard_degree = shards.value;
  options.tensor_degree = tensor_degree.value.value_or(1);
  AddOtherDegrees(parallelism, options);
  TESSERA_ASSIGN_OR_RETURN(options.ring_degree, RingDegreeOf(parallelism.context()));
  for (const auto& [usual, used] : {std::pair{"data.num_replicas", replicas.source},
                                    {"data.shard_degree", shards.source},
                                    {"tensor.degree", tensor_degree.source}}) {
    if (used.empty()) continue;
    settings.spellings.emplace_back(usual, used == "fsdp.process_group" ? used + "'s K" : used);
  }
  if (fsdp.has_sharding_strategy()) {
    settings.spellings.emplace_back("data.name to HSDP", "fsdp.sharding_strategy to HYBRID_SHARD");
  }
  return settings;
}

absl::StatusOr<Layout> LayoutSettings::Create(int world_size, int hosts) const {
  absl::StatusOr<Layout> layout = Layout::Create(options, world_size, hosts);
  if (layout.ok()) return layout;
  return BadInput(absl::StrReplaceAll(layout.status().message(), spellings),
                  world_size == 1 ? " --ranks=N starts more." : "");
}

}  // namespace tessera
