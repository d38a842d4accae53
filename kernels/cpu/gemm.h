// The matrix product, summed in float32 and rounded once.
#pragma once

#include "kernels/matrix.h"

namespace tessera::kernels {

// Sets `c` to `a` times `b`, plus `addend` if that has data. The addend may be `c` itself, or a
// bias with a row stride of 0. Both have adjacent columns, and no size may be 0. An element's bits
// depend only on its own row of `a` and column of `b`, so threads may cut the work anywhere.
void Gemm(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c);

// Into a `target` with adjacent columns. It is quick for a transposed source too.
void CopyMatrix(const Matrix& source, const Matrix& target);

}  // namespace tessera::kernels
