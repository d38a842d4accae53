#include "parallel/box.h"

#include <algorithm>

namespace tessera {

std::vector<int64_t> Box::Shape() const {
  std::vector<int64_t> shape(ranges.size());
  std::ranges::transform(ranges, shape.begin(), &Range::size);
  return shape;
}

int64_t Box::Numel() const {
  int64_t count = 1;
  for (const Range range : ranges) count *= range.size();
  return count;
}

void Box::ForEachRun(Range elements, const std::function<void(Range)>& visit) const {
  // A run spans the trailing dims that the box covers completely, and the box's range of the next
  // dim outwards.
  int64_t run = 1;
  for (size_t dim = ranges.size(); dim-- > 0;) {
    run *= ranges[dim].size();
    if (ranges[dim].size() != whole_shape[dim]) break;
  }
  for (int64_t element = elements.begin; element < elements.end;) {
    int64_t index = 0;
    int64_t stride = 1;
    int64_t rest = element;
    for (size_t dim = ranges.size(); dim-- > 0;) {
      index += (ranges[dim].begin + rest % ranges[dim].size()) * stride;
      rest /= ranges[dim].size();
      stride *= whole_shape[dim];
    }
    const int64_t length = std::min(run - element % run, elements.end - element);
    visit({index, index + length});
    element += length;
  }
}

int64_t Box::ElementsBefore(int64_t index) const {
  // From the last dim outwards: `before` counts within the slice that holds `index`.
  int64_t before = 0;
  int64_t slice = 1;
  for (size_t dim = ranges.size(); dim-- > 0;) {
    const Range range = ranges[dim];
    if (range.size() == 0) return 0;
    const int64_t place = index % whole_shape[dim];
    const bool inside = place >= range.begin && place < range.end;
    before = ClipTo({0, place}, range).size() * slice + (inside ? before : 0);
    slice *= range.size();
    index /= whole_shape[dim];
  }
  return index > 0 ? slice : before;
}

}  // namespace tessera
