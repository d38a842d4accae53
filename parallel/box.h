// A rectangular part of a whole tensor, given by a range of indices in each dim. It is index
// arithmetic only, and holds no data.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "parallel/range.h"

namespace tessera {

struct Box {
  std::vector<int64_t> whole_shape;
  std::vector<Range> ranges;  // One for each dim.

  std::vector<int64_t> Shape() const;
  int64_t Numel() const;

  // Numbers the box's elements in row-major order, and visits the range `elements` of them in runs
  // that are contiguous in the whole tensor. `visit` gets each run's flat indices in the whole
  // tensor.
  void ForEachRun(Range elements, const std::function<void(Range)>& visit) const;

  // Returns how many of the box's elements have a flat index below `index` in the whole tensor.
  int64_t ElementsBefore(int64_t index) const;

  bool operator==(const Box&) const = default;
};

}  // namespace tessera
