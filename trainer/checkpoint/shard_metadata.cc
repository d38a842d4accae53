#include "trainer/checkpoint/shard_metadata.h"

#include <algorithm>
#include <iterator>

#include "base/json.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/manifest.h"

namespace tessera {
namespace {

std::string Encode(const ShardList& shard_list) {
  Json list = Json::array();
  for (const auto& [name, region, dtype, shard] : shard_list) {
    list.push_back({name, region.whole_shape(), RegionToJson(region), dtype, shard});
  }
  std::string text;
  Json::to_msgpack(list, text);
  return text;
}

ShardList Decode(const std::string& text) {
  ShardList shard_list;
  for (const Json& item : Json::from_msgpack(text)) {
    shard_list.push_back({item[0], RegionFromJson(item[2], item[1]), item[3], item[4]});
  }
  return shard_list;
}

}  // namespace

ShardList MetadataOf(const Shards& shards) {
  ShardList shard_list;
  for (const auto& [name, region, values] : shards) {
    TORCH_CHECK(values.numel() == region.size(), "The shard of ", name, " has ", values.numel(),
                " values for ", region.size(), " elements");
    shard_list.push_back({name, region, values.scalar_type(), shard_list.size()});
  }
  return shard_list;
}

std::vector<ShardList> GatherMetadata(const Group& group, const ShardList& own) {
  std::vector<ShardList> by_rank;
  std::ranges::transform(GatherTexts(group, Encode(own)), std::back_inserter(by_rank), Decode);
  return by_rank;
}

ShardList ScatterMetadata(const Group& group, const std::vector<ShardList>& by_rank) {
  std::vector<std::string> texts;
  std::ranges::transform(by_rank, std::back_inserter(texts), Encode);
  return Decode(ScatterTexts(group, texts));
}

absl::StatusOr<std::map<std::string, ShardMetadata>> ByName(const std::vector<ShardList>& by_rank) {
  std::map<std::string, ShardMetadata> by_name;
  for (const ShardList& shard_list : by_rank) {
    for (const ShardMetadata& metadata : shard_list) {
      const ShardMetadata& first = by_name.try_emplace(metadata.name, metadata).first->second;
      if (first.region.whole_shape() != metadata.region.whole_shape() ||
          first.dtype != metadata.dtype) {
        return BadInput("The shards of ", metadata.name, " differ in their whole shape or dtype.");
      }
    }
  }
  return by_name;
}

}  // namespace tessera
