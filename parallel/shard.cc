#include "parallel/shard.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

bool IsInside(Range range, int64_t size) {
  return 0 <= range.begin && range.begin <= range.end && range.end <= size;
}

bool IsInside(const Region& region, const std::vector<int64_t>& shape) {
  const auto inside = [](Range range, int64_t size) { return IsInside(range, size); };
  return region.whole_shape() == shape && std::ranges::equal(region.box.ranges, shape, inside) &&
         IsInside(region.elements, region.box.Numel());
}

bool Overlap(const Box& a, const Box& b) {
  return std::ranges::equal(a.ranges, b.ranges,
                            [](Range x, Range y) { return ClipTo(x, y).size() > 0; });
}

}  // namespace

Region Region::Whole(const std::vector<int64_t>& shape) {
  Box box{shape, {}};
  for (const int64_t size : shape) box.ranges.push_back({0, size});
  return {box, {0, box.Numel()}};
}

Region Region::Within(Range indices) const {
  return Slice(
      ClipTo({box.ElementsBefore(indices.begin), box.ElementsBefore(indices.end)}, elements));
}

bool Tile(std::vector<Region> regions, const std::vector<int64_t>& shape) {
  std::ranges::sort(regions, {}, [](const Region& region) { return region.elements.begin; });
  std::vector<Region> joined;  // One for each box.
  for (const Region& region : regions) {
    if (!IsInside(region, shape)) return false;
    if (region.size() == 0) continue;
    auto known = std::ranges::find(joined, region.box, &Region::box);
    if (known == joined.end()) {
      const auto overlaps = [&](const Region& other) { return Overlap(other.box, region.box); };
      if (std::ranges::any_of(joined, overlaps)) return false;
      known = joined.insert(known, {region.box, {}});
    }
    if (std::exchange(known->elements.end, region.elements.end) != region.elements.begin) {
      return false;
    }
  }
  int64_t held = 0;
  for (const Region& region : joined) held += region.size();
  return held == c10::multiply_integers(shape);
}

Shard Shard::Whole(std::string name, const at::Tensor& tensor) {
  return {std::move(name), Region::Whole(tensor.sizes().vec()), tensor};
}

}  // namespace tessera
