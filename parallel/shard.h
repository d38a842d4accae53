// What a rank holds of a named tensor, in terms that no layout changes. Checkpoints are made of
// these.
//
//   Shards state = {Shard::Whole("loss_scale", loss_scale)};
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "parallel/range.h"
#include "parallel/sharding.h"

namespace tessera {

// Consecutive elements of a box, numbered in row-major order. A Sharding gives the box, and data
// parallelism cuts it anywhere.
struct Region {
  static Region Whole(const std::vector<int64_t>& shape);

  int64_t size() const { return elements.size(); }
  const std::vector<int64_t>& whole_shape() const { return box.whole_shape; }

  // Its elements that have these flat indices in the whole tensor.
  Region Within(Range indices) const;
  // Its elements with these numbers, counted from its own first.
  Region Slice(Range part) const {
    return {box, {elements.begin + part.begin, elements.begin + part.end}};
  }

  bool operator==(const Region&) const = default;

  Box box;
  Range elements;
};

// Whether the regions hold each element of a tensor of this shape exactly once.
bool Tile(std::vector<Region> regions, const std::vector<int64_t>& shape);

struct Shard {
  static Shard Whole(std::string name, const at::Tensor& tensor);

  std::string name;
  Region region;
  at::Tensor values;  // The region's elements, in any shape. Loading writes into it.
};

// Several ranks may hold the same elements, and a rank may hold several shards of one name.
using Shards = std::vector<Shard>;

}  // namespace tessera
