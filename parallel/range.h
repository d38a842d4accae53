// Ranges of indices, and the one rule by which Tessera divides a length among ranks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tessera {

// The half-open range [begin, end) of indices.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// Splits `size` indices into `parts` parts, and returns part number `part`. Each part is ceil(size
// / parts) long until the indices run out, so 5 among 4 splits as 2, 2, 1 and 0.
inline Range SplitRange(int64_t size, int64_t parts, int64_t part) {
  const int64_t length = CeilDiv(size, parts);
  return {std::min(size, part * length), std::min(size, (part + 1) * length)};
}

// Returns `shape` with the length of `dim` replaced by `size`.
inline std::vector<int64_t> Resized(const auto& shape, int64_t dim, int64_t size) {
  std::vector<int64_t> resized(shape.begin(), shape.end());
  resized[dim] = size;
  return resized;
}

// The size of each SplitRange.
inline std::vector<int64_t> SplitSizes(int64_t size, int64_t parts) {
  std::vector<int64_t> sizes(parts);
  for (int64_t part = 0; part < parts; ++part) sizes[part] = SplitRange(size, parts, part).size();
  return sizes;
}

// Splits `range` into consecutive parts of at most `length` indices.
inline std::vector<Range> Chunks(Range range, int64_t length) {
  std::vector<Range> chunks;
  for (int64_t begin = range.begin; begin < range.end; begin += length) {
    chunks.push_back({begin, std::min(begin + length, range.end)});
  }
  return chunks;
}

// The part of `range` that lies in `window`, counted from the window's start.
inline Range ClipTo(Range range, Range window) {
  return {std::clamp(range.begin, window.begin, window.end) - window.begin,
          std::clamp(range.end, window.begin, window.end) - window.begin};
}

}  // namespace tessera
