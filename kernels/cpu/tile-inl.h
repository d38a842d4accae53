// The building blocks of a matmul: a tile of the result that stays in registers, and the copies
// that pack operands of any dtype and strides into the layouts that the tile reads.
//
// A packed operand consists of 32-bit words, which are typed as floats. A word is one float32, or,
// for processors that multiply bfloat16, a pair of neighbours along the matmul's inner dimension.
#if defined(TESSERA_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_TILE_INL_H_
#undef TESSERA_TILE_INL_H_
#else
#define TESSERA_TILE_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/cpu/element.h"
#include "kernels/cpu/vector-inl.h"
#include "kernels/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {

inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);

inline constexpr bool kHas32Registers = kLanes == 16;

// Calls `body` with a pointer of the matrix's type to its first element.
template <typename Body>
HWY_INLINE void WithData(const Matrix& matrix, const Body& body) {
  if (matrix.is_bfloat16) {
    body(reinterpret_cast<BFloat16*>(matrix.data));
  } else {
    body(reinterpret_cast<float*>(matrix.data));
  }
}

enum class Packing : uint8_t { kFloats, kColumnPairs, kRowPairs };

// Reads a matrix that has a column stride of 1 as words. A last, incomplete pair ends with 0.
template <Packing kPacking, typename T>
struct Words {
  HWY_INLINE Words(const Matrix& source, const T* data)
      : source(source),
        data(data),
        rows(CeilDiv(source.rows, kPacking == Packing::kRowPairs ? 2 : 1)),
        columns(CeilDiv(source.columns, kPacking == Packing::kColumnPairs ? 2 : 1)) {}

  template <bool kWhole>
  HWY_INLINE Floats Load(int64_t row, Chunk<kWhole> at) const {
    if constexpr (kPacking == Packing::kFloats) {
      return at.Load(data + row * source.row_stride);
    } else if constexpr (kPacking == Packing::kColumnPairs) {
      return hn::BitCast(
          kFloats, hn::LoadN(hn::ScalableTag<T>(), data + row * source.row_stride + 2 * at.begin,
                             std::min(2 * at.count(), source.columns - 2 * at.begin)));
    } else {
      // A widened bfloat16 is the upper half of its word.
      const T* const first = data + 2 * row * source.row_stride;
      const auto low = hn::ShiftRight<16>(hn::BitCast(hn::ScalableTag<uint32_t>(), at.Load(first)));
      return hn::Or(hn::BitCast(kFloats, low),
                    2 * row + 1 < source.rows ? at.Load(first + source.row_stride) : Splat(0));
    }
  }

  Matrix source;
  const T* data;
  int64_t rows;
  int64_t columns;
};

// Calls `body` with the Words of `source`.
template <Packing kPacking, typename Body>
HWY_INLINE void WithWords(const Matrix& source, const Body& body) {
  if constexpr (kPacking == Packing::kFloats) {
    WithData(source, [&]<typename T>(T* data) HWY_ATTR { body(Words<kPacking, T>(source, data)); });
  } else {
    body(Words<kPacking, BFloat16>(source, reinterpret_cast<BFloat16*>(source.data)));
  }
}

// The accumulators for `kRows` rows of the result, each `kVectors` vectors wide.
template <int64_t kRows, int64_t kVectors>
class Tile {
 public:
  HWY_INLINE Tile() {
    HWY_UNROLL(32)
    for (Floats& sum : sums_) sum = Splat(0);
  }

  // Adds the outer product of a column of `a`, whose elements are `a_stride` apart, and a row of
  // `b`.
  HWY_INLINE void Add(const float* a, int64_t a_stride, const float* b) {
    HWY_UNROLL(32)
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      sums_[i] = hn::MulAdd(Splat(a[i / kVectors * a_stride]),
                            hn::LoadU(kFloats, b + i % kVectors * kLanes), sums_[i]);
    }
  }

  // The same for words that are pairs. It needs HWY_NATIVE_DOT_BF16.
  HWY_INLINE void AddPairs(const float* a, int64_t a_stride, const float* b) {
    const hn::ScalableTag<BFloat16> halves;
    Floats unused = Splat(0);
    HWY_UNROLL(32)
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      sums_[i] = hn::ReorderWidenMulAccumulate(
          kFloats, hn::BitCast(halves, Splat(a[i / kVectors * a_stride])),
          hn::BitCast(halves, hn::LoadU(kFloats, b + i % kVectors * kLanes)), sums_[i], unused);
    }
  }

  template <typename T>
  HWY_INLINE void Add(const T* c, int64_t stride) {
    HWY_UNROLL(32)
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      sums_[i] = sums_[i] + ChunkOf(i).Load(c + i / kVectors * stride);
    }
  }

  template <typename T>
  HWY_INLINE void Store(T* c, int64_t stride) const {
    HWY_UNROLL(32)
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      ChunkOf(i).Store(sums_[i], c + i / kVectors * stride);
    }
  }

 private:
  static HWY_INLINE Chunk<true> ChunkOf(int64_t i) { return {i % kVectors * kLanes, kLanes}; }

  std::array<Floats, kRows * kVectors> sums_;
};

// Copies the rows of `source`, which has a column stride of 1, and pads each with zeros to a whole
// number of vectors.
template <Packing kPacking = Packing::kFloats>
HWY_INLINE void CopyRows(const Matrix& source, float* target, int64_t stride) {
  WithWords<kPacking>(source, [&](const auto words) HWY_ATTR {
    for (int64_t row = 0; row < words.rows; ++row, target += stride) {
      ForEachChunk(words.columns, [&](auto at) HWY_ATTR {
        hn::StoreU(words.Load(row, at), kFloats, target + at.begin);
      });
    }
  });
}

// Transposes a square of kLanes vectors in registers. Each pass moves one bit of the row index into
// the lane index.
HWY_INLINE void Transpose(std::array<Floats, kLanes>& rows) {
  HWY_UNROLL(4)
  for (int64_t done = 1; done < kLanes; done *= 2) {
    const std::array<Floats, kLanes> old = rows;
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      rows[2 * i] = hn::InterleaveWholeLower(kFloats, old[i], old[i + kLanes / 2]);
      rows[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, old[i], old[i + kLanes / 2]);
    }
  }
}

// Transposes up to kLanes rows of `source`, which has a column stride of 1, into the first kLanes
// columns of `target`.
template <Packing kPacking = Packing::kFloats>
HWY_INLINE void CopyTransposed(const Matrix& source, float* target, int64_t stride) {
  WithWords<kPacking>(source, [&](const auto words) HWY_ATTR {
    ForEachChunk(words.columns, [&](auto at) HWY_ATTR {
      std::array<Floats, kLanes> rows;
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) {
        rows[i] = i < words.rows ? words.Load(i, at) : Splat(0);
      }
      Transpose(rows);
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) {
        if (i < at.count()) hn::StoreU(rows[i], kFloats, target + (at.begin + i) * stride);
      }
    });
  });
}

// Lays `b` out as [panels, rows, kPanel], with zeros that fill each row's last vector.
template <int64_t kPanel, bool kPairs = false>
void PackPanels(const Matrix& b, float* panels) {
  constexpr int64_t kInWord = kPairs ? 2 : 1;
  const auto place = [&, depth = CeilDiv(b.rows, kInWord)](int64_t row, int64_t column) {
    return panels + (column / kPanel * depth + row / kInWord) * kPanel + column % kPanel;
  };
  if (b.column_stride != 1) {
    for (int64_t column = 0; column < b.columns; column += kLanes) {
      const Range some{column, std::min(column + kLanes, b.columns)};
      CopyTransposed<kPairs ? Packing::kColumnPairs : Packing::kFloats>(
          b.Columns(some).Transposed(), place(0, column), kPanel);
    }
    return;
  }

  // Copy a few rows at a time, because the panels may all map to one cache set.
  constexpr int64_t kRowsTogether = 8;
  for (int64_t row = 0; row < b.rows; row += kRowsTogether) {
    const Matrix some = b.Rows({row, std::min(row + kRowsTogether, b.rows)});
    for (int64_t column = 0; column < b.columns; column += kPanel) {
      CopyRows<kPairs ? Packing::kRowPairs : Packing::kFloats>(
          some.Columns({column, std::min(column + kPanel, b.columns)}), place(row, column), kPanel);
    }
  }
}

// Computes target = scale * sums + addend, where an addend without data counts as 0. `target` must
// have a column stride of 1, and `addend` may alias it.
inline void StoreRows(const float* sums, int64_t stride, float scale, const Matrix& addend,
                      const Matrix& target) {
  WithData(target, [&](auto* row) HWY_ATTR {
    WithData(addend, [&](const auto* extra) HWY_ATTR {
      for (int64_t i = 0; i < target.rows; ++i, sums += stride, row += target.row_stride) {
        ForEachChunk(target.columns, [&](auto at) HWY_ATTR {
          const Floats base = extra == nullptr ? Splat(0) : at.Load(extra + i * addend.row_stride);
          at.Store(hn::MulAdd(at.Load(sums), Splat(scale), base), row);
        });
      }
    });
  });
}

}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
