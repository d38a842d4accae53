#include "trainer/checkpoint/load.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/json.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/shard_metadata.h"

namespace tessera {
namespace {

// For error messages: the tensors' file if there is just one, and otherwise their folder.
std::string PlaceOf(const StoredTensors& stored) {
  std::set<std::string> files;
  for (const auto& [name, tensor] : stored.tensors) {
    for (const StoredTensor::Piece& piece : tensor.pieces) {
      files.insert(std::filesystem::path(piece.file).filename());
    }
  }
  if (files.size() == 1) return stored.folder / *files.begin();
  return stored.folder.empty() ? "." : stored.folder;
}

// Maps a tensor's name in the state to its stored name.
using Sources = std::map<std::string, std::string>;

std::string Describe(const std::vector<int64_t>& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string Listed(std::string_view heading, std::span<const std::string> items) {
  constexpr size_t kMaxShown = 8;
  if (items.empty()) return "";
  return absl::StrCat(
      "\n", heading, ":\n  ",
      absl::StrJoin(items.first(std::min(kMaxShown, items.size())), "\n  ",
                    [](std::string* text, const std::string& item) { *text += Printable(item); }),
      items.size() > kMaxShown ? absl::StrCat("\n  and ", items.size() - kMaxShown, " more") : "");
}

std::optional<std::string> DescribeMismatch(const StoredTensor& stored,
                                            const ShardMetadata& wanted) {
  if (stored.shape != wanted.region.whole_shape()) {
    return absl::StrCat(" is ", Describe(stored.shape), ", and should be ",
                        Describe(wanted.region.whole_shape()));
  }
  if (stored.dtype == wanted.dtype ||
      (at::isFloatingType(stored.dtype) && at::isFloatingType(wanted.dtype))) {
    return std::nullopt;
  }
  return absl::StrCat(" is of type ", toString(stored.dtype), ", and should be ",
                      toString(wanted.dtype));
}

absl::StatusOr<Sources> Match(const StoredTensors& stored, const std::vector<ShardList>& held,
                              const LoadOptions& options) {
  TESSERA_ASSIGN_OR_RETURN(const auto wanted, ByName(held));
  std::set<std::string> names;
  Sources sources;
  std::vector<std::string> extra;
  for (const auto& [name, tensor] : stored.tensors) {
    names.insert(name);
    const RuleMatch match = Apply(options.rules, name);
    if (match.skip) continue;
    if (!wanted.contains(match.name)) {
      if (options.may_be_extra && options.may_be_extra(match.name)) continue;
      extra.push_back(match.name == name ? name : absl::StrCat(name, ", as ", match.name));
    } else if (!sources.emplace(match.name, name).second) {
      return BadInput("Both ", sources[match.name], " and ", name, " would be loaded as ",
                      match.name, ".");
    }
  }
  std::vector<std::string> missing;
  std::vector<std::string> misfits;
  for (const auto& [name, metadata] : wanted) {
    if (sources.contains(name)) {
      if (const auto misfit = DescribeMismatch(stored.tensors.at(sources[name]), metadata)) {
        misfits.push_back(name + *misfit);
      }
    } else if (Apply(options.rules, name).skip) {
      names.insert(name);
    } else if (!options.may_be_missing || !options.may_be_missing(name)) {
      missing.push_back(name);
    }
  }
  TESSERA_RETURN_IF_ERROR(CheckRules(options.rules, names));
  if (missing.empty() && extra.empty() && misfits.empty()) return sources;
  const std::string lists =
      Listed("Missing", missing) + Listed("Extra", extra) + Listed("Misshapen", misfits);
  return BadInput("The tensors in ", PlaceOf(stored), " do not fit.", std::string_view(lists));
}

// Reads chunks of stored tensors. After an error it returns zeros, so that ranks that wait to
// receive those chunks do not hang.
class Reader {
 public:
  Reader(const StoredTensors& stored, const Sources& sources, const TensorRules& rules)
      : stored_(stored), sources_(sources), rules_(rules) {}

  at::Tensor Read(const ShardMetadata& metadata, Range part) {
    const std::string& name = sources_.at(metadata.name);
    const absl::StatusOr<at::Tensor> values =
        error_.ok() ? stored_.Read(name, metadata.region.Slice(part)) : error_;
    error_.Update(values.status());
    if (!values.ok()) return at::zeros({part.size()}, metadata.dtype);
    const std::optional<at::ScalarType> cast = Apply(rules_, name).cast;
    return (cast && values->is_floating_point() ? values->to(*cast) : *values).to(metadata.dtype);
  }

  const absl::Status& error() const { return error_; }

 private:
  const StoredTensors& stored_;
  const Sources& sources_;
  const TensorRules& rules_;
  absl::Status error_;
};

template <typename Chunk>
void Fill(const Shard& shard, const Chunk& chunk_of) {
  const at::Tensor target = shard.values.detach();
  const at::Tensor dense = target.contiguous();
  for (const Range part : Chunks({0, target.numel()}, kChunkElements)) {
    dense.view(-1).slice(0, part.begin, part.end).copy_(chunk_of(part));
  }
  if (!dense.is_same(target)) target.copy_(dense);
}

// Orders the ranks' shards by tensor name. All ranks then advance together, and none waits while
// another receives its whole state.
std::multimap<std::string, std::pair<int, const ShardMetadata*>> InOrder(
    const std::map<int, ShardList>& by_rank, const Sources& sources) {
  std::multimap<std::string, std::pair<int, const ShardMetadata*>> order;
  for (const auto& [rank, shard_list] : by_rank) {
    for (const ShardMetadata& metadata : shard_list) {
      if (sources.contains(metadata.name)) order.emplace(metadata.name, std::pair(rank, &metadata));
    }
  }
  return order;
}

}  // namespace

absl::StatusOr<std::set<std::string>> LoadShards(const Group& group, const StoredTensors& stored,
                                                 const Shards& state, const LoadOptions& options) {
  std::map<int, ShardList> served = {{group.rank(), MetadataOf(state)}};
  const std::vector<ShardList> held = GatherMetadata(group, served[group.rank()]);
  TESSERA_ASSIGN_OR_RETURN(
      const std::string matched, FromFirstRank(group, [&]() -> absl::StatusOr<std::string> {
        TESSERA_ASSIGN_OR_RETURN(const Sources found, Match(stored, held, options));
        return Json(found).dump();
      }));
  const Sources sources = Json::parse(matched);
  for (int rank = 1; options.first_rank_reads && rank < std::ssize(held); ++rank) {
    served[rank] = held[rank];
  }

  if (options.first_rank_reads) ConnectToFirstRank(group);
  Reader reader(stored, sources, options.rules);
  for (const auto& [name, place] : InOrder(served, sources)) {
    const auto [rank, metadata] = place;
    if (rank != group.rank()) {
      for (const Range part : Chunks({0, metadata->region.size()}, kChunkElements)) {
        group.Send(reader.Read(*metadata, part).view(at::kByte), rank);
      }
      continue;
    }
    Fill(state[metadata->shard], [&](Range part) {
      if (rank == 0 || !options.first_rank_reads) return reader.Read(*metadata, part);
      at::Tensor values = at::empty({part.size()}, metadata->dtype);
      group.Receive(values.view(at::kByte), 0);
      return values;
    });
  }
  TESSERA_RETURN_IF_ERROR(Agree(group, reader.error()));
  std::set<std::string> left;
  for (const Shard& shard : state) {
    if (!sources.contains(shard.name)) left.insert(shard.name);
  }
  return left;
}

}  // namespace tessera
