#include "parallel/layout.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "parallel/bounds.h"
#include "parallel/status.h"

namespace tessera {
namespace {

std::string ListFactorings(int ranks) {
  std::vector<std::string> pairs;
  for (const int64_t d : Divisors(ranks)) pairs.push_back(absl::StrCat(d, " x ", ranks / d));
  return absl::StrCat("For num_replicas x shard_degree use ", JoinWithOr(pairs), ".");
}

std::string Ranks(int count) { return absl::StrCat(count, count == 1 ? " rank" : " ranks"); }

// `what` describes the `ranks` that are to be divided.
absl::Status CheckDivides(std::string_view field, int degree, int ranks, std::string_view what) {
  if (degree >= 1 && ranks % degree == 0) return absl::OkStatus();
  return BadInput(field, " is ", degree,
                  degree < 1 ? ", but must be positive and divide " : ", which does not divide ",
                  what, ". Use ", ListDivisors(ranks), ", or another number of ranks.");
}

absl::StatusOr<int> ResolveReplicas(const LayoutOptions& options, int ranks, int hosts) {
  const auto given = [](std::optional<int> degree) { return degree == -1 ? std::nullopt : degree; };
  const std::optional<int> replicas = given(options.num_replicas);
  const std::optional<int> shards = given(options.shard_degree);
  const std::string what =
      absl::StrCat("the ", ranks, " data-parallel rank", ranks == 1 ? "" : "s");

  if (replicas) TESSERA_RETURN_IF_ERROR(CheckDivides("data.num_replicas", *replicas, ranks, what));
  if (shards) TESSERA_RETURN_IF_ERROR(CheckDivides("data.shard_degree", *shards, ranks, what));
  if (replicas && shards && *replicas != ranks / *shards) {
    return BadInput("data.num_replicas (", *replicas, ") times data.shard_degree (", *shards,
                    ") must equal ", what, ". ", ListFactorings(ranks));
  }
  const std::optional<int> asked = shards ? ranks / *shards : replicas;

  if (options.data == DataParallelKind::kHsdp) {
    if (asked) return *asked;
    if (ranks % hosts == 0) return options.shards_outermost ? ranks / hosts : hosts;
    return BadInput("data.name is HSDP, which has one replica a host by default, but ", hosts,
                    " hosts do not divide ", what, ". ", ListFactorings(ranks));
  }
  const bool ddp = options.data == DataParallelKind::kDdp;
  const int implied = ddp ? ranks : 1;
  if (asked.value_or(implied) == implied) return implied;
  return BadInput(shards ? absl::StrCat("data.shard_degree is ", *shards)
                         : absl::StrCat("data.num_replicas is ", replicas.value_or(0)),
                  ", but ",
                  ddp ? "DDP puts a whole replica on each of " : "FSDP shards over all of ", what,
                  ". Set data.name to HSDP, or leave the degrees out or set them to -1.");
}

// Returns the data-parallel size: the world size divided by the other degrees.
absl::StatusOr<int> DataRanks(const LayoutOptions& options, int world_size) {
  int left = world_size;
  std::vector<std::string> taken;
  for (const auto& [field, degree] : {std::pair{"tensor.degree", options.tensor_degree},
                                      {"axial.degree", options.axial_degree},
                                      {"context.degree", options.context_degree},
                                      {"pipeline.degree", options.pipeline_degree}}) {
    const std::string what =
        taken.empty() ? absl::StrCat("the job's ", Ranks(left))
                      : absl::StrCat("the ", Ranks(left), " that ", absl::StrJoin(taken, " and "),
                                     taken.size() == 1 ? " leaves" : " leave");
    TESSERA_RETURN_IF_ERROR(CheckDivides(field, degree, left, what));
    left /= degree;
    if (degree > 1) taken.emplace_back(field);
  }
  return left;
}

absl::StatusOr<std::vector<Mesh::Axis>> InOrder(std::vector<Mesh::Axis> axes,
                                                const LayoutOptions& options) {
  if (options.shards_outermost && !options.axis_order.empty()) {
    return BadInput(
        "axis_order is given, but fsdp.process_group orders the axes too. Leave one of them out.");
  }
  if (options.shards_outermost) std::swap(axes[1], axes[2]);
  std::vector<std::string> names;
  names.reserve(axes.size());
  for (const Mesh::Axis& axis : axes) names.push_back(axis.name);
  auto next = axes.begin();
  for (const std::string& name : options.axis_order) {
    const auto axis = std::ranges::find(next, axes.end(), name, &Mesh::Axis::name);
    if (axis == axes.end()) {
      return BadInput("axis_order has \"", name,
                      "\", but may name only these, each once: ", JoinWithOr(names), ".");
    }
    std::rotate(next++, axis, axis + 1);
  }
  return axes;
}

absl::StatusOr<Mesh> ModuleMesh(Layout::Module module, const LayoutOptions& options,
                                const Mesh& mesh) {
  const bool is_moe = module == Layout::kMoe;
  const std::string block = is_moe ? Layout::kExpert : Layout::NameOf(module);
  const ModuleDegrees given =
      std::array{options.o_proj, options.mlp, options.lm_head, options.moe}[module];
  const int tensor = given.tensor.value_or(is_moe ? 1 : options.tensor_degree);
  const int experts = is_moe ? options.expert_degree : 1;

  const int ranks = mesh.Size(Layout::StageAxes());
  const std::string stage = options.pipeline_degree > 1
                                ? absl::StrCat("the ", Ranks(ranks), " of a pipeline stage")
                                : absl::StrCat("the job's ", Ranks(ranks));
  TESSERA_RETURN_IF_ERROR(CheckDivides("expert.degree", experts, ranks, stage));
  TESSERA_RETURN_IF_ERROR(CheckDivides(
      block + ".tensor_degree", tensor, ranks / experts,
      experts == 1 ? stage
                   : absl::StrCat("the ", Ranks(ranks / experts), " that expert.degree leaves")));
  const int data = ranks / experts / tensor;
  if (given.data.value_or(data) != data) {
    return BadInput(
        block, ".data_degree is ", given.data.value_or(0), ", but a tensor degree of ", tensor,
        is_moe ? absl::StrCat(" and an expert degree of ", experts, " leave ") : " leaves ", data,
        " of ", stage, ". Use that, or leave it out.");
  }
  int shards = options.data == DataParallelKind::kDdp ? 1 : data;
  if (options.data == DataParallelKind::kHsdp) {
    shards = std::gcd(data, mesh.Size({Layout::kShard, Layout::kContext}));
  }
  Mesh::AxisNames all = Layout::StageAxes();
  all.insert(all.begin(), Layout::kPipeline);
  return Mesh::Create({{Layout::kPipeline, options.pipeline_degree},
                       {Layout::kReplicate, data / shards},
                       {Layout::kShard, shards},
                       {Layout::kExpert, experts},
                       {Layout::kTensor, tensor}},
                      mesh.GroupOf(0, all));
}

}  // namespace

std::string Layout::NameOf(Module module) {
  return std::array{"o_proj", "mlp", "lm_head", "moe_tp"}[module];
}

absl::StatusOr<Layout> Layout::Create(const LayoutOptions& options, int world_size, int hosts) {
  if (hosts < 1 || world_size < hosts) {
    return BadInput("A job needs a host, and a rank on each, but has ", world_size, " ranks on ",
                    hosts, " hosts.");
  }
  TESSERA_ASSIGN_OR_RETURN(const int data_ranks, DataRanks(options, world_size));
  TESSERA_RETURN_IF_ERROR(
      CheckDivides("ring_degree", options.ring_degree, options.context_degree, "context.degree"));
  const bool stages_outermost = options.axis_order.empty() || options.axis_order[0] == kPipeline;
  const int hosts_a_stage =
      stages_outermost ? hosts / std::gcd(hosts, options.pipeline_degree) : hosts;
  TESSERA_ASSIGN_OR_RETURN(const int replicas, ResolveReplicas(options, data_ranks, hosts_a_stage));
  TESSERA_ASSIGN_OR_RETURN(std::vector<Mesh::Axis> axes,
                           InOrder({{kPipeline, options.pipeline_degree},
                                    {kReplicate, replicas},
                                    {kShard, data_ranks / replicas},
                                    {kContext, options.context_degree},
                                    {kAxial, options.axial_degree},
                                    {kTensor, options.tensor_degree}},
                                   options));
  TESSERA_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Create(std::move(axes)));
  std::vector<Mesh> modules;
  for (const Module module : kModules) {
    TESSERA_ASSIGN_OR_RETURN(Mesh own, ModuleMesh(module, options, mesh));
    modules.push_back(std::move(own));
  }
  return Layout(std::move(mesh), std::move(modules), options.data == DataParallelKind::kDdp,
                options.ring_degree);
}

Mesh::AxisNames Layout::ShardAxes() const {
  return is_ddp_ ? Mesh::AxisNames{kShard} : Mesh::AxisNames{kShard, kContext};
}

Mesh::AxisNames Layout::ReplicaAxes() const {
  return is_ddp_ ? Mesh::AxisNames{kReplicate, kContext} : Mesh::AxisNames{kReplicate};
}

std::string Layout::ToString() const {
  std::vector<std::string> parts;
  const auto add = [&parts](std::string_view name, int degree, int usual = 1) {
    if (degree != usual) parts.push_back(absl::StrCat(name, " ", degree));
  };
  add(kPipeline, pipeline_degree());
  if (num_replicas() > 1 && shard_degree() > 1) {
    parts.push_back(
        absl::StrCat("HSDP ", num_replicas(), " replicas x ", shard_degree(), " shards"));
  } else if (num_replicas() > 1) {
    parts.push_back(absl::StrCat("DDP ", num_replicas()));
  } else if (shard_degree() > 1) {
    parts.push_back(absl::StrCat("FSDP ", shard_degree()));
  }
  add(kContext, context_degree());
  if (ring_degree_ > 1) {
    parts.back() += ring_degree_ == context_degree() ? " in a ring"
                                                     : absl::StrCat(" in a ring of ", ring_degree_);
  }
  add(kAxial, axial_degree());
  add(kTensor, tensor_degree());
  add(kExpert, expert_degree());
  for (const Module module : kModules) {
    add(NameOf(module), tensor_degree(module), module == kMoe ? 1 : tensor_degree());
  }
  return parts.empty() ? "one rank" : absl::StrJoin(parts, ", ");
}

}  // namespace tessera
