// The part of a named tensor that a rank holds, described by its position in the whole tensor and
// so independently of the parallel layout. Checkpoints are made of these shards.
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

// A range of consecutive elements of a Box, numbered in row-major order. A tensor's Sharding
// determines the box, and data parallelism may then cut the flattened box at any element.
struct Region {
  static Region Whole(const std::vector<int64_t>& shape);

  int64_t size() const { return elements.size(); }
  const std::vector<int64_t>& whole_shape() const { return box.whole_shape; }

  // Returns the part of this region whose flat indices in the whole tensor lie in `indices`.
  Region Within(Range indices) const;
  // Returns the elements `part` of this region, counted from the region's first element.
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
