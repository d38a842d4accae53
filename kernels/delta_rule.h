// The gated delta rule in chunks, as the CPU's kernel and the batched matmuls both compute it.
//
// A head has a state S [key_dim, value_dim]. For each token, with unit vectors q and k:
//
//   S = decay S;   S += k (beta (v - S^T k))^T;   output = S^T q / sqrt(key_dim)
//
// Let the rows of Q (with its scale), K and V be a chunk's tokens, and S the state before them.
// D[i, j] is the product of the decays after token j up to token i, and 0 above the diagonal.
// gamma[i] is that product from the chunk's start, and delta is the last row of D. With * for
// elementwise products, and vectors that scale rows:
//
//   (I + A) U = beta * (V - gamma * (K S)),  where A = beta * D * (K K^T) below the diagonal
//   output    = gamma * (Q S) + (D * (Q K^T)) U
//   next S    = gamma[last] S + K^T (delta * U)
//
// Each entry of D is the exponential of its own sum of log decays, and never of the difference of
// two running sums. So a decay of 0 is exact, and costs the decays near 1 beside it no precision.
#pragma once

#include <cstdint>

namespace tessera::kernels {

inline constexpr int64_t kDeltaChunk = 64;  // In tokens.
// Added to the sum of squares that normalizes a query or a key.
inline constexpr double kDeltaEpsilon = 1e-6;

}  // namespace tessera::kernels
