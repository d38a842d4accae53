#include "trainer/checkpoint/holdings.h"

#include <algorithm>
#include <iterator>

#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/base/json.h"
#include "trainer/checkpoint/manifest.h"

namespace tessera {
namespace {

std::string Encode(const Holdings& holdings) {
  Json list = Json::array();
  for (const auto& [name, region, dtype, shard] : holdings) {
    list.push_back({name, region.whole_shape(), RegionToJson(region), dtype, shard});
  }
  std::string text;
  Json::to_msgpack(list, text);
  return text;
}

Holdings Decode(const std::string& text) {
  Holdings holdings;
  for (const Json& item : Json::from_msgpack(text)) {
    holdings.push_back({item[0], RegionFromJson(item[2], item[1]), item[3], item[4]});
  }
  return holdings;
}

}  // namespace

Holdings HoldingsOf(const Shards& shards) {
  Holdings holdings;
  for (const auto& [name, region, values] : shards) {
    TORCH_CHECK(values.numel() == region.size(), "The shard of ", name, " has ", values.numel(),
                " values for ", region.size(), " elements");
    holdings.push_back({name, region, values.scalar_type(), holdings.size()});
  }
  return holdings;
}

std::vector<Holdings> GatherHoldings(const Group& group, const Holdings& own) {
  std::vector<Holdings> by_rank;
  std::ranges::transform(GatherTexts(group, Encode(own)), std::back_inserter(by_rank), Decode);
  return by_rank;
}

Holdings ScatterHoldings(const Group& group, const std::vector<Holdings>& by_rank) {
  std::vector<std::string> texts;
  std::ranges::transform(by_rank, std::back_inserter(texts), Encode);
  return Decode(ScatterTexts(group, texts));
}

absl::StatusOr<std::map<std::string, Holding>> ByName(const std::vector<Holdings>& by_rank) {
  std::map<std::string, Holding> by_name;
  for (const Holdings& holdings : by_rank) {
    for (const Holding& holding : holdings) {
      const Holding& first = by_name.try_emplace(holding.name, holding).first->second;
      if (first.region.whole_shape() != holding.region.whole_shape() ||
          first.dtype != holding.dtype) {
        return BadInput("The shards of ", holding.name, " differ in their whole shape or dtype.");
      }
    }
  }
  return by_name;
}

}  // namespace tessera
