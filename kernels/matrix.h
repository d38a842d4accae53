// A view of a matrix, whose element type is known only at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "parallel/range.h"

namespace tessera::kernels {

// Does not own its data. Strides are in elements, and one of them must be 1. "Adjacent columns" in
// the kernels' comments means a column stride of 1. A default-constructed Matrix, and any slice of
// one, has null `data`.
struct Matrix {
  int64_t element_bytes() const { return is_bfloat16 ? 2 : 4; }
  std::byte* At(int64_t row, int64_t column = 0) const {
    return data + (row * row_stride + column * column_stride) * element_bytes();
  }
  Matrix Rows(Range some) const {
    return {At(some.begin), is_bfloat16, some.size(), columns, row_stride, column_stride};
  }
  Matrix Columns(Range some) const { return Transposed().Rows(some).Transposed(); }
  Matrix Transposed() const {
    return {data, is_bfloat16, columns, rows, column_stride, row_stride};
  }

  static Matrix OfFloats(float* data, int64_t rows, int64_t columns, int64_t row_stride) {
    return {reinterpret_cast<std::byte*>(data), false, rows, columns, row_stride, 1};
  }

  std::byte* data = nullptr;
  bool is_bfloat16 = false;  // Otherwise the elements are float32.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

}  // namespace tessera::kernels
