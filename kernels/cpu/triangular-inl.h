// Matmuls and triangular solves on small float32 matrices that are already in the cache, so nothing
// is packed. They skip the tiles that a triangle leaves empty.
#if defined(TESSERA_TRIANGULAR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_TRIANGULAR_INL_H_
#undef TESSERA_TRIANGULAR_INL_H_
#else
#define TESSERA_TRIANGULAR_INL_H_
#endif

#include <cstdint>

#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {

inline constexpr int64_t kTileRows = kHas32Registers ? 8 : 4;
inline constexpr int64_t kTileColumns = 2 * kLanes;

// A view whose sizes are multiples of kTileColumns. Only the left operand of a matmul or a solve
// may have a column stride other than 1.
struct Block {
  float* Row(int64_t row) const { return data + row * stride; }
  HWY_INLINE Floats Get(int64_t row, int64_t column) const {
    return hn::LoadU(kFloats, Row(row) + column);
  }
  HWY_INLINE void Set(int64_t row, int64_t column, Floats values) const {
    hn::StoreU(values, kFloats, Row(row) + column);
  }

  Block Transposed() const { return {data, columns, rows, column_stride, stride}; }
  Block RowsReversed() const { return {Row(rows - 1), rows, columns, -stride, column_stride}; }
  Block Reversed() const { return RowsReversed().Transposed().RowsReversed().Transposed(); }

  float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;
  int64_t column_stride = 1;
};

enum class Triangle : uint8_t {
  kNone,
  kLowerLeft,    // The left operand is 0 above its diagonal.
  kUpperLeft,    // The left operand is 0 below its diagonal.
  kLowerResult,  // Only the result's diagonal and what is below it are wanted.
};

// The tile of `a` times `b` at `row` and `column`, summed over `depth` only.
HWY_INLINE Tile<kTileRows, 2> TileOfProduct(const Block& a, const Block& b, int64_t row,
                                            int64_t column, Range depth) {
  Tile<kTileRows, 2> tile;
  const float* left = a.Row(row) + depth.begin * a.column_stride;
  const float* right = b.Row(depth.begin) + column;
  HWY_UNROLL(4)
  for (int64_t i = depth.begin; i < depth.end; ++i, left += a.column_stride, right += b.stride) {
    tile.Add(left, a.stride, right);
  }
  return tile;
}

// Sets `c` to `a` times `b`, or adds that to it.
template <bool kAdds>
HWY_NOINLINE void MultiplyBlocks(Block a, Block b, Block c, Triangle triangle = Triangle::kNone) {
  for (int64_t column = 0; column < c.columns; column += kTileColumns) {
    for (int64_t row = triangle == Triangle::kLowerResult ? column : 0; row < c.rows;
         row += kTileRows) {
      Tile<kTileRows, 2> tile =
          TileOfProduct(a, b, row, column,
                        {triangle == Triangle::kUpperLeft ? row : 0,
                         triangle == Triangle::kLowerLeft ? row + kTileRows : a.columns});
      if (kAdds) tile.Add(c.Row(row) + column, c.stride);
      tile.Store(c.Row(row) + column, c.stride);
    }
  }
}

// Replaces `x` by the solution y of y = x + a y. Only what is below the diagonal of `a` is read.
HWY_NOINLINE inline void SubstituteForward(Block a, Block x) {
  for (int64_t row = 0; row < x.rows; row += kTileRows) {
    for (int64_t column = 0; column < x.columns; column += kTileColumns) {
      Tile<kTileRows, 2> tile = TileOfProduct(a, x, row, column, {0, row});
      tile.Add(x.Row(row) + column, x.stride);
      tile.Store(x.Row(row) + column, x.stride);
    }
    for (int64_t column = 0; column < x.columns; column += kLanes) {
      std::array<Floats, kTileRows> solved;
      HWY_UNROLL(8)
      for (int64_t i = 0; i < kTileRows; ++i) {
        solved[i] = x.Get(row + i, column);
        HWY_UNROLL(8)
        for (int64_t j = 0; j < i; ++j) {
          const float factor = a.Row(row + i)[(row + j) * a.column_stride];
          solved[i] = hn::MulAdd(Splat(factor), solved[j], solved[i]);
        }
        x.Set(row + i, column, solved[i]);
      }
    }
  }
}

// The same for y = x + a^T y.
inline void SubstituteBackward(const Block& a, const Block& x) {
  SubstituteForward(a.Transposed().Reversed(), x.RowsReversed());
}

inline void TransposeBlock(const Block& source, const Block& target) {
  for (int64_t row = 0; row < source.rows; row += kLanes) {
    CopyTransposed(Matrix::OfFloats(source.Row(row), kLanes, source.columns, source.stride),
                   target.data + row, target.stride);
  }
}

}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
