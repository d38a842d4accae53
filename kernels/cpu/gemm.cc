// A cache-blocked matmul. A block of `b` is packed to stay in the L2 cache. A strip of a few rows
// of `a` is packed to stay in the L1 cache, and is multiplied by the whole block. Packing also
// converts and transposes, so no operand needs a separate copy. While a tile is multiplied, its
// result and whatever is packed next are prefetched.
#include "kernels/cpu/gemm.h"

#include <unistd.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/scratch.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kRows = kHas32Registers ? 8 : 6;
constexpr int64_t kVectors = kHas32Registers ? 3 : 2;
constexpr int64_t kPanel = kVectors * kLanes;
constexpr int64_t kDepth = kHas32Registers ? 512 : 384;  // In words.
constexpr int64_t kLine = 16;                            // The floats in a cache line.

// A strip is laid out as its source is: row by row, or column by column.
constexpr int64_t kRowStride = kDepth + kLine;
constexpr int64_t kColumnStride = 8;
constexpr int64_t kStripSize = kRowStride * kColumnStride;
// This many column-by-column strips are packed together, because they share cache lines of their
// source.
constexpr int64_t kStrips = 8;

// When the inner dimension takes several blocks, a bfloat16 result needs float32 partial sums. They
// are kept for about this many rows at a time.
constexpr int64_t kMaxSummedRows = 1024;

// The `length` indices from `first` on, without those from `end` on.
Range UpTo(int64_t first, int64_t length, int64_t end) {
  return {std::min(first, end), std::min(first + length, end)};
}

// The columns of a block of `b` that fill about half of the L2 cache.
int64_t MaxColumns(int64_t depth) {
  static const int64_t cache =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20);
  return RoundUp(cache / 2 / (depth * int64_t{sizeof(float)}) - kLine, kPanel);
}

// Returns the block size that covers `size` in the fewest near-equal blocks of at most `most`,
// rounded up to `multiple`.
int64_t EvenBlock(int64_t size, int64_t most, int64_t multiple) {
  return RoundUp(CeilDiv(size, CeilDiv(size, most)), multiple);
}

// Prefetches a matrix one cache line at a time, interleaved with the multiplications.
class Prefetcher {
 public:
  HWY_INLINE explicit Prefetcher(const Matrix& matrix) {
    const Matrix runs = matrix.column_stride == 1 ? matrix : matrix.Transposed();
    run_ = runs.data;
    runs_left_ = runs.columns > 0 ? runs.rows : 0;
    last_ = runs.columns * runs.element_bytes() - 1;
    stride_ = runs.row_stride * runs.element_bytes();
  }

  HWY_INLINE bool Step() {
    if (runs_left_ == 0) return false;
    __builtin_prefetch(run_ + std::min(offset_, last_), /*rw=*/0, /*locality=*/2);
    if (offset_ < last_) {
      offset_ += kLine * sizeof(float);
    } else {
      offset_ = 0;
      run_ += stride_;
      --runs_left_;
    }
    return true;
  }

 private:
  const std::byte* run_;
  int64_t runs_left_;
  int64_t last_;
  int64_t stride_;
  int64_t offset_ = 0;
};

// The sources of the next strips of `a`, and of the next block of `b`.
struct Ahead {
  Prefetcher strips;
  Prefetcher block;
};

template <bool kPairs, bool kByRow, int64_t kWidth>
HWY_INLINE void MultiplyTile(const float* strip, const float* panel, int64_t depth,
                             const Matrix& addend, const Matrix& c, Ahead& ahead) {
  constexpr int64_t kUnroll = kHas32Registers ? 4 : 8;
  constexpr int64_t kRowsAhead = 6;
  Tile<kRows, kWidth> tile;
  const auto step = [&]() HWY_ATTR {
    for (int64_t i = 0; i < kWidth * kLanes; i += kLine) {
      __builtin_prefetch(panel + kRowsAhead * kPanel + i);
    }
    if constexpr (kPairs) {
      tile.AddPairs(strip, kByRow ? kRowStride : 1, panel);
    } else {
      tile.Add(strip, kByRow ? kRowStride : 1, panel);
    }
    strip += kByRow ? 1 : kColumnStride;
    panel += kPanel;
  };
  Prefetcher result(addend.data != nullptr && addend.row_stride != 0 ? addend : c);
  Ahead next = ahead;
  for (int64_t left = depth / kUnroll; left > 0; --left) {
    if (!result.Step()) next.block.Step();
    if (!next.strips.Step()) next.block.Step();
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kUnroll; ++i) step();
  }
  for (int64_t left = depth % kUnroll; left > 0; --left) step();
  ahead = next;

  if (c.rows < kRows || c.columns < kWidth * kLanes) {
    std::array<float, kRows * kPanel> sums;
    tile.Store(sums.data(), kPanel);
    return StoreRows(sums.data(), kPanel, 1, addend, c);
  }
  if (addend.data != nullptr) {
    WithData(addend, [&](const auto* data) HWY_ATTR { tile.Add(data, addend.row_stride); });
  }
  WithData(c, [&](auto* data) HWY_ATTR { tile.Store(data, c.row_stride); });
}

template <bool kPairs, bool kByRow>
HWY_NOINLINE void Sweep(const float* strip, const float* panels, int64_t depth,
                        const Matrix& addend, const Matrix& c, Ahead& ahead) {
  for (int64_t column = 0; column < c.columns; column += kPanel, panels += depth * kPanel) {
    const Range some{column, std::min(column + kPanel, c.columns)};
    const Matrix extra = addend.Columns(some);
    const Matrix tile = c.Columns(some);
    if (some.size() <= kLanes) {
      MultiplyTile<kPairs, kByRow, 1>(strip, panels, depth, extra, tile, ahead);
    } else if (some.size() <= kPanel - kLanes) {
      MultiplyTile<kPairs, kByRow, kVectors - 1>(strip, panels, depth, extra, tile, ahead);
    } else {
      MultiplyTile<kPairs, kByRow, kVectors>(strip, panels, depth, extra, tile, ahead);
    }
  }
}

template <bool kPairs>
void PackStrips(const Matrix& a, float* strips) {
  if (a.column_stride == 1) {
    // The results of stale rows are discarded anyway, but those might hold denormals, which are
    // slow.
    std::fill(strips + a.rows * kRowStride, strips + kRows * kRowStride, 0);
    return CopyRows<kPairs ? Packing::kColumnPairs : Packing::kFloats>(a, strips, kRowStride);
  }
  if constexpr (kLanes == 2 * kRows) {  // A vector has a column of two strips.
    const hn::Half<decltype(kFloats)> half;
    WithWords<kPairs ? Packing::kRowPairs : Packing::kFloats>(
        a.Transposed(), [&](const auto words) HWY_ATTR {
          for (int64_t row = 0; row < words.rows; ++row) {
            ForEachChunk(words.columns, [&](auto at) HWY_ATTR {
              const Floats both = words.Load(row, at);
              float* const first = strips + at.begin / kRows * kStripSize + row * kColumnStride;
              hn::Store(hn::LowerHalf(half, both), half, first);
              hn::Store(hn::UpperHalf(half, both), half, first + kStripSize);
            });
          }
        });
    return;
  }
  // Most strips can be read as whole vectors.
  using Part = hn::CappedTag<float, kColumnStride>;
  const int64_t whole = (a.rows + kRows - kColumnStride) / kRows;
  WithData(a, [&]<typename T>(const T* data) HWY_ATTR {
    for (int64_t column = 0; column < a.columns; ++column, data += a.column_stride) {
      for (int64_t strip = 0; strip < whole; ++strip) {
        for (int64_t i = 0; i < kColumnStride; i += hn::MaxLanes(Part())) {
          hn::Store(Widen(Part(), hn::LoadU(hn::Rebind<T, Part>(), data + strip * kRows + i)),
                    Part(), strips + strip * kStripSize + column * kColumnStride + i);
        }
      }
    }
  });
  for (int64_t row = whole * kRows; row < a.rows; row += kRows) {
    CopyRows(a.Rows({row, a.rows}).Transposed(), strips + row / kRows * kStripSize, kColumnStride);
  }
}

template <bool kPairs>
void MultiplyBlock(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c,
                   const Matrix& next_b, float* scratch) {
  constexpr int64_t kInWord = kPairs ? 2 : 1;
  float* strips = scratch;
  float* next_strips = scratch + kStrips * kStripSize;
  float* const panels = scratch + 2 * kStrips * kStripSize;
  PackPanels<kPanel, kPairs>(b, panels);
  const auto sweep = a.column_stride == 1 ? Sweep<kPairs, true> : Sweep<kPairs, false>;
  const int64_t together = a.column_stride == 1 ? 1 : kStrips;
  const int64_t depth = CeilDiv(a.columns, kInWord);
  PackStrips<kPairs>(a.Rows(UpTo(0, together * kRows, a.rows)), strips);
  Ahead ahead{Prefetcher({}), Prefetcher(next_b)};
  for (const Range rows : Chunks({0, a.rows}, together * kRows)) {
    const Matrix next = a.Rows(UpTo(rows.end, together * kRows, a.rows));
    for (int64_t i = 0; i * kRows < rows.size(); ++i) {
      // Each sweep prefetches only what is packed right after it, as rows that are a power of 2
      // apart would soon evict one another.
      const Range words = SplitRange(depth, together, i);
      const Matrix part =
          next.Columns(UpTo(words.begin * kInWord, words.size() * kInWord, a.columns));
      ahead.strips = Prefetcher(part);
      const Range own = UpTo(rows.begin + i * kRows, kRows, rows.end);
      sweep(strips + i * kStripSize, panels, depth, addend.Rows(own), c.Rows(own), ahead);
      if (part.rows > 0) PackStrips<kPairs>(part, next_strips + words.begin * kColumnStride);
    }
    std::swap(strips, next_strips);
  }
}

template <bool kPairs>
void MultiplyInBlocks(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  constexpr int64_t kInWord = kPairs ? 2 : 1;
  const int64_t words = EvenBlock(CeilDiv(a.columns, kInWord), kDepth, kLine);
  const int64_t depth = words * kInWord;
  const int64_t width = EvenBlock(c.columns, MaxColumns(words), kPanel);
  const bool sums_apart = c.is_bfloat16 && a.columns > depth;
  const int64_t height = sums_apart ? EvenBlock(c.rows, kMaxSummedRows, kRows) : c.rows;
  const int64_t packed = 2 * kStrips * kStripSize + words * width;
  float* const scratch = Scratch(packed + (sums_apart ? height * width : 0));
  const auto block_at = [&](int64_t row, int64_t column) {
    return b.Rows(UpTo(row, depth, b.rows)).Columns(UpTo(column, width, b.columns));
  };
  for (const Range rows : Chunks({0, c.rows}, height)) {
    for (const Range columns : Chunks({0, c.columns}, width)) {
      const Matrix result = c.Rows(rows).Columns(columns);
      const Matrix partial =
          sums_apart ? Matrix::OfFloats(scratch + packed, rows.size(), columns.size(), width)
                     : result;
      Matrix so_far = addend.Rows(rows).Columns(columns);
      for (const Range terms : Chunks({0, a.columns}, depth)) {
        const bool is_last = terms.end == a.columns;
        MultiplyBlock<kPairs>(
            a.Rows(rows).Columns(terms), block_at(terms.begin, columns.begin), so_far,
            is_last ? result : partial,
            is_last ? block_at(0, columns.end) : block_at(terms.end, columns.begin), scratch);
        so_far = partial;
      }
    }
  }
}

bool MultipliesPairs() { return HWY_NATIVE_DOT_BF16; }

void Multiply(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  if constexpr (HWY_NATIVE_DOT_BF16) {
    if (a.is_bfloat16 && b.is_bfloat16) return MultiplyInBlocks<true>(a, b, addend, c);
  }
  MultiplyInBlocks<false>(a, b, addend, c);
}

void Copy(const Matrix& source, const Matrix& target) {
  constexpr int64_t kSide = 64;
  std::array<float, kSide * kSide> block;
  for (int64_t row = 0; row < source.rows; row += kSide) {
    for (int64_t column = 0; column < source.columns; column += kSide) {
      const Range rows = UpTo(row, kSide, source.rows);
      const Range columns = UpTo(column, kSide, source.columns);
      PackPanels<kSide>(source.Rows(rows).Columns(columns), block.data());
      StoreRows(block.data(), kSide, 1, {}, target.Rows(rows).Columns(columns));
    }
  }
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

HWY_EXPORT(MultipliesPairs);
HWY_EXPORT(Multiply);
HWY_EXPORT(Copy);

bool GemmUsesBFloat16Instructions() { return HWY_DYNAMIC_DISPATCH(MultipliesPairs)(); }

void Gemm(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  HWY_DYNAMIC_DISPATCH(Multiply)(a, b, addend, c);
}

void CopyMatrix(const Matrix& source, const Matrix& target) {
  HWY_DYNAMIC_DISPATCH(Copy)(source, target);
}

}  // namespace tessera::kernels
#endif
