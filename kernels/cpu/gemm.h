// The CPU matmul, which accumulates in float32 and rounds once.
#pragma once

#include "kernels/matrix.h"

namespace tessera::kernels {

// Computes c = a b + addend, where an addend without data counts as 0. The addend may be `c`
// itself, or a bias with a row stride of 0. `c` and `addend` must have a column stride of 1, and no
// size may be 0. The bits of an output element depend only on its own row of `a` and column of `b`,
// so threads may divide the output anywhere.
void Gemm(const Matrix& a, const Matrix& b, const Matrix& addend, const Matrix& c);

// True on AMD processors with bfloat16 instructions, which flush denormals to 0. Elsewhere Gemm
// widens its operands to float32.
bool GemmUsesBFloat16Instructions();

// Copies `source` into `target`, which must have a column stride of 1. It is fast for a transposed
// source too.
void CopyMatrix(const Matrix& source, const Matrix& target);

}  // namespace tessera::kernels
