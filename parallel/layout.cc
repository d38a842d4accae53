#include "parallel/layout.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <set>
#include <string_view>
#include <vector>

#include "parallel/status.h"

namespace tessera {
namespace {

std::set<int64_t> Divisors(int64_t n) {
  std::set<int64_t> divisors;
  for (int64_t d = 1; d * d <= n; ++d) {
    if (n % d == 0) divisors.insert({d, n / d});
  }
  return divisors;
}

std::string JoinWithOr(const std::vector<std::string>& items) {
  if (items.size() < 2) return absl::StrJoin(items, "");
  return absl::StrCat(absl::StrJoin(items.begin(), items.end() - 1, ", "), " or ", items.back());
}

std::string ListFactorings(int ranks) {
  std::vector<std::string> pairs;
  for (const int64_t d : Divisors(ranks)) pairs.push_back(absl::StrCat(d, " x ", ranks / d));
  return absl::StrCat("For num_replicas x shard_degree use ", JoinWithOr(pairs), ".");
}

// `what` describes the `ranks` that are to be divided.
absl::Status CheckDivides(std::string_view field, int degree, int ranks, std::string_view what) {
  if (degree >= 1 && ranks % degree == 0) return absl::OkStatus();
  return BadInput(field, " is ", degree, ", which does not divide ", what, ". Use ",
                  ListDivisors(ranks), ", or another number of ranks.");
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

}  // namespace

absl::StatusOr<Layout> Layout::Create(const LayoutOptions& options, int world_size, int hosts) {
  if (hosts < 1 || world_size < hosts) {
    return BadInput("A job needs a host, and a rank on each, but has ", world_size, " ranks on ",
                    hosts, " hosts.");
  }
  TESSERA_RETURN_IF_ERROR(
      CheckDivides("tensor.degree", options.tensor_degree, world_size,
                   absl::StrCat("the job's ", world_size, " rank", world_size == 1 ? "" : "s")));
  const int rest = world_size / options.tensor_degree;
  TESSERA_RETURN_IF_ERROR(CheckDivides(
      "axial.degree", options.axial_degree, rest,
      absl::StrCat(rest == world_size ? "the job's " : "the ", rest, " rank", rest == 1 ? "" : "s",
                   rest == world_size ? "" : " that tensor.degree leaves")));
  const int data_ranks = rest / options.axial_degree;
  TESSERA_ASSIGN_OR_RETURN(const int replicas, ResolveReplicas(options, data_ranks, hosts));
  std::vector<Mesh::Axis> axes = {{kReplicate, replicas},
                                  {kShard, data_ranks / replicas},
                                  {kAxial, options.axial_degree},
                                  {kTensor, options.tensor_degree}};
  if (options.shards_outermost) std::swap(axes[0], axes[1]);
  TESSERA_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Create(std::move(axes)));
  return Layout(std::move(mesh));
}

std::string Layout::ToString() const {
  std::vector<std::string> parts;
  if (num_replicas() > 1 && shard_degree() > 1) {
    parts.push_back(
        absl::StrCat("HSDP ", num_replicas(), " replicas x ", shard_degree(), " shards"));
  } else if (num_replicas() > 1) {
    parts.push_back(absl::StrCat("DDP ", num_replicas()));
  } else if (shard_degree() > 1) {
    parts.push_back(absl::StrCat("FSDP ", shard_degree()));
  }
  if (axial_degree() > 1) parts.push_back(absl::StrCat("axial ", axial_degree()));
  if (tensor_degree() > 1) parts.push_back(absl::StrCat("tensor ", tensor_degree()));
  return parts.empty() ? "one rank" : absl::StrJoin(parts, ", ");
}

std::string ListDivisors(int64_t n) {
  std::vector<std::string> divisors;
  for (const int64_t d : Divisors(n)) divisors.push_back(absl::StrCat(d));
  return JoinWithOr(divisors);
}

}  // namespace tessera
