#include "trainer/checkpoint/write_plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "parallel/agree.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// Replicas split the writing of a tensor only into chunks of at least this many elements, which
// keeps the manifest short.
constexpr int64_t kMinElements = 1 << 20;

struct Holder {
  size_t rank;
  const ShardMetadata* metadata;
};

class Divider {
 public:
  explicit Divider(size_t ranks) : by_rank_(ranks), bytes_(ranks) {}

  // Assigns each element of `tensor` to one rank that holds it. Returns whether the holders' shards
  // cover the whole tensor.
  bool Divide(const SafetensorsEntry& tensor, std::vector<Holder> holders) {
    std::vector<Region> pieces;
    while (!holders.empty()) {
      const Box box = holders[0].metadata->region.box;
      const auto same = std::ranges::stable_partition(
          holders, [&](const Holder& holder) { return holder.metadata->region.box != box; });
      DivideBox(tensor, {same.begin(), same.end()}, pieces);
      holders.erase(same.begin(), same.end());
    }
    return Tile(pieces, tensor.shape);
  }

  std::vector<ShardList> Take() { return std::move(by_rank_); }

 private:
  // Between two neighbouring cuts, the same ranks hold every element.
  void DivideBox(const SafetensorsEntry& tensor, const std::vector<Holder>& holders,
                 std::vector<Region>& pieces) {
    std::set<int64_t> cuts;
    for (const auto& [rank, metadata] : holders) {
      if (metadata->region.size() > 0) {
        cuts.insert({metadata->region.elements.begin, metadata->region.elements.end});
      }
    }
    for (int64_t begin = 0; const int64_t end : cuts) {
      const Range between{std::exchange(begin, end), end};
      std::vector<Holder> able = holders;
      std::erase_if(able, [&](const Holder& holder) {
        return ClipTo(between, holder.metadata->region.elements).size() == 0;
      });
      if (able.empty()) continue;
      for (const Range part :
           Chunks(between, std::max(kMinElements, CeilDiv(between.size(), std::ssize(able))))) {
        const auto [rank, metadata] = std::ranges::min(
            able, {}, [this](const Holder& holder) { return bytes_[holder.rank]; });
        pieces.push_back({metadata->region.box, part});
        by_rank_[rank].push_back({tensor.name, pieces.back(), tensor.dtype, metadata->shard});
        bytes_[rank] += part.size() * at::elementSize(tensor.dtype);
      }
    }
  }

  std::vector<ShardList> by_rank_;
  std::vector<size_t> bytes_;
};

// The tensors to store, each with its name in the state.
absl::StatusOr<std::vector<std::pair<SafetensorsEntry, std::string>>> ListTensors(
    const std::vector<ShardList>& held, const TensorRules& rules) {
  TESSERA_ASSIGN_OR_RETURN(const auto by_name, ByName(held));
  std::set<std::string> names;
  for (const auto& [name, metadata] : by_name) names.insert(name);
  TESSERA_RETURN_IF_ERROR(CheckRules(rules, names));
  std::vector<std::pair<SafetensorsEntry, std::string>> tensors;
  std::set<std::string> taken = {"__metadata__"};
  for (const auto& [name, metadata] : by_name) {
    const RuleMatch match = Apply(rules, name);
    if (match.skip) continue;
    const at::ScalarType dtype =
        at::isFloatingType(metadata.dtype) ? match.cast.value_or(metadata.dtype) : metadata.dtype;
    if (!SafetensorsName(dtype)) {
      return BadInput(name, " cannot be stored as ", toString(dtype), ".");
    }
    if (!taken.insert(match.name).second) {
      return BadInput("Two tensors would be saved as ", match.name, ".");
    }
    tensors.push_back({{match.name, dtype, metadata.region.whole_shape()}, name});
  }
  std::ranges::sort(tensors, {}, [](const auto& tensor) {
    return std::pair(-static_cast<int>(at::elementSize(tensor.first.dtype)), tensor.first.name);
  });
  return tensors;
}

absl::Status Divide(const std::vector<ShardList>& held, const TensorRules& rules, WritePlan& plan) {
  TESSERA_ASSIGN_OR_RETURN(const auto tensors, ListTensors(held, rules));
  std::map<std::string, std::vector<Holder>> holders;
  for (size_t rank = 0; rank < held.size(); ++rank) {
    for (const ShardMetadata& metadata : held[rank])
      holders[metadata.name].push_back({rank, &metadata});
  }
  Divider divider(held.size());
  for (const auto& [tensor, name] : tensors) {
    if (!divider.Divide(tensor, holders[name])) {
      return BadInput("The ranks' shards do not make up ", name, ".");
    }
    plan.tensors.push_back(tensor);
    if (name != tensor.name) plan.renamed_from[tensor.name] = name;
  }
  plan.by_rank = divider.Take();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WritePlan> WritePlan::Create(const Group& group, const ShardList& held,
                                            const TensorRules& rules) {
  WritePlan plan;
  const std::vector<ShardList> all = GatherMetadata(group, held);
  TESSERA_RETURN_IF_ERROR(
      Agree(group, group.rank() == 0 ? Divide(all, rules, plan) : absl::OkStatus()));
  plan.own = ScatterMetadata(group, plan.by_rank);
  return plan;
}

std::vector<at::Tensor> WritePlan::Select(const Shards& state) const {
  std::vector<at::Tensor> views;
  for (const ShardMetadata& piece : own) {
    const Shard& shard = state.at(piece.shard);
    const Range part = ClipTo(piece.region.elements, shard.region.elements);
    views.push_back(shard.values.detach().reshape(-1).slice(0, part.begin, part.end));
  }
  return views;
}

}  // namespace tessera
