// A cache-blocked matmul. A block of `b` is packed to stay in the L2 cache. A strip of a few rows
// of `a` is packed to stay in the L1 cache, and is multiplied by the whole block. Packing also
// converts to float32 and transposes, so no operand needs a separate copy.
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
constexpr int64_t kDepth = 384;
constexpr int64_t kLine = 16;  // The floats in a cache line.

// A strip is laid out as its source is: row by row, or column by column.
constexpr int64_t kRowStride = kDepth + kLine;
constexpr int64_t kColumnStride = 8;
constexpr int64_t kStripSize = kRowStride * kColumnStride;
// This many column-by-column strips are packed together, because they share cache lines of their
// source.
constexpr int64_t kStrips = 4;

// When the inner dimension takes several blocks, a bfloat16 result needs float32 partial sums. They
// are kept for about this many rows at a time.
constexpr int64_t kMaxSummedRows = 1024;

int64_t MaxColumns() {
  static const int64_t cache =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20);
  return RoundUp(cache / 2 / (kDepth * int64_t{sizeof(float)}) - kLine, kPanel);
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

template <bool kByRow, int64_t kWidth>
HWY_NOINLINE void MultiplyTile(const float* strip, const float* panel, int64_t depth,
                               const Matrix& addend, const Matrix& c, Prefetcher& ahead) {
  constexpr int64_t kUnroll = 8;
  constexpr int64_t kRowsAhead = 6;
  Tile<kRows, kWidth> tile;
  const auto step = [&]() HWY_ATTR {
    for (int64_t i = 0; i < kWidth * kLanes; i += kLine) {
      __builtin_prefetch(panel + kRowsAhead * kPanel + i);
    }
    tile.Add(strip, kByRow ? kRowStride : 1, panel);
    strip += kByRow ? 1 : kColumnStride;
    panel += kPanel;
  };
  Prefetcher result(addend.data != nullptr && addend.row_stride != 0 ? addend : c);
  Prefetcher next = ahead;
  for (int64_t left = depth / kUnroll; left > 0; --left) {
    result.Step();
    next.Step();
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

template <bool kByRow>
void Sweep(const float* strip, const float* panels, int64_t depth, const Matrix& addend,
           const Matrix& c, Prefetcher& ahead) {
  for (int64_t column = 0; column < c.columns; column += kPanel, panels += depth * kPanel) {
    const Range some{column, std::min(column + kPanel, c.columns)};
    auto* multiply = MultiplyTile<kByRow, kVectors>;
    if (some.size() <= 2 * kLanes) multiply = MultiplyTile<kByRow, 2>;
    if (some.size() <= kLanes) multiply = MultiplyTile<kByRow, 1>;
    multiply(strip, panels, depth, addend.Columns(some), c.Columns(some), ahead);
  }
}

void PackStrips(const Matrix& a, float* strips) {
  // Zero the last strip. The results of its stale rows are discarded anyway, but those rows might
  // hold denormals, which are slow.
  if (a.rows % kRows != 0) std::fill_n(strips + a.rows / kRows * kStripSize, kStripSize, 0);
  if (a.column_stride == 1) return CopyRows(a, strips, kRowStride);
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

void MultiplyBlock(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c,
                   float* scratch) {
  float* const panels = scratch + kStrips * kStripSize;
  PackPanels<kPanel>(b, panels);
  const auto sweep = a.column_stride == 1 ? Sweep<true> : Sweep<false>;
  const int64_t together = a.column_stride == 1 ? kRows : kStrips * kRows;
  for (int64_t first = 0; first < c.rows; first += together) {
    const int64_t end = std::min(first + together, c.rows);
    PackStrips(a.Rows({first, end}), scratch);
    Prefetcher ahead(a.Rows({end, std::min(end + together, c.rows)}));
    const float* strip = scratch;
    for (int64_t row = first; row < end; row += kRows, strip += kStripSize) {
      const Range some{row, std::min(row + kRows, end)};
      sweep(strip, panels, a.columns, addend.Rows(some), c.Rows(some), ahead);
    }
  }
}

void Multiply(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  const int64_t depth = EvenBlock(a.columns, kDepth, kLine);
  const int64_t width = EvenBlock(c.columns, MaxColumns() * (kDepth / depth), kPanel);
  const bool sums_apart = c.is_bfloat16 && a.columns > depth;
  const int64_t height = sums_apart ? EvenBlock(c.rows, kMaxSummedRows, kRows) : c.rows;
  const int64_t packed = kStrips * kStripSize + depth * width;
  float* const scratch = Scratch(packed + (sums_apart ? height * width : 0));
  for (const Range rows : Chunks({0, c.rows}, height)) {
    for (const Range columns : Chunks({0, c.columns}, width)) {
      const Matrix result = c.Rows(rows).Columns(columns);
      const Matrix partial =
          sums_apart ? Matrix::OfFloats(scratch + packed, rows.size(), columns.size(), width)
                     : result;
      Matrix so_far = addend.Rows(rows).Columns(columns);
      for (const Range terms : Chunks({0, a.columns}, depth)) {
        MultiplyBlock(a.Rows(rows).Columns(terms), b.Rows(terms).Columns(columns), so_far,
                      terms.end == a.columns ? result : partial, scratch);
        so_far = partial;
      }
    }
  }
}

void Copy(const Matrix& source, const Matrix& target) {
  constexpr int64_t kSide = 64;
  std::array<float, kSide * kSide> block;
  for (int64_t row = 0; row < source.rows; row += kSide) {
    for (int64_t column = 0; column < source.columns; column += kSide) {
      const Range rows{row, std::min(row + kSide, source.rows)};
      const Range columns{column, std::min(column + kSide, source.columns)};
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

HWY_EXPORT(Multiply);
HWY_EXPORT(Copy);

void Gemm(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c) {
  HWY_DYNAMIC_DISPATCH(Multiply)(a, b, addend, c);
}

void CopyMatrix(const Matrix& source, const Matrix& target) {
  HWY_DYNAMIC_DISPATCH(Copy)(source, target);
}

}  // namespace tessera::kernels
#endif
