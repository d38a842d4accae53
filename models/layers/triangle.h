// AlphaFold2's triangle updates of a pair grid, [batch, I, J, channels]. See grid.h.
//
// Each module normalizes its input, and returns a residual update with the same sharding. With
// `through` set to kRows, edge ij looks at the edges ik that leave i, and the rows may be sharded.
// With kColumns it looks at the edges kj that enter j, and the columns may be sharded.
#pragma once

#include <cstdint>
#include <memory>

#include "models/layers/axial_attention.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/sharded_module.h"

namespace tessera {

// The sum over k of a[i, k] * b[j, k] for kRows, and of a[k, i] * b[k, j] for kColumns.
at::Tensor TriangleProduct(AxialAttention::Within through, const at::Tensor& a, const at::Tensor& b,
                           const Sharding& held, Kernels kernels = Kernels::kFast);

// The triangle multiplicative update: "outgoing" for kRows, and "incoming" for kColumns.
class TriangleMultiplication : public ShardedModule {
 public:
  TriangleMultiplication(AxialAttention::Within through, int64_t dim, int64_t hidden_dim,
                         Kernels kernels = Kernels::kFast);

  at::Tensor forward(const at::Tensor& pair, const Sharding& held,
                     const at::Tensor& mask = {}) const;

  // The two halves of forward, for a caller that fuses its residual add into the norm.
  const LayerNorm& norm() const { return *norm_in_; }
  at::Tensor AfterNorm(const at::Tensor& x, const Sharding& held, const at::Tensor& mask) const;
  std::vector<ops::OpUse> Ops() const override { return {{ops::Op::kGate}, {ops::Op::kTranspose}}; }

 private:
  AxialAttention::Within through_;
  Kernels kernels_;
  std::shared_ptr<LayerNorm> norm_in_;
  std::shared_ptr<LayerNorm> norm_out_;
  std::shared_ptr<Linear> a_;
  std::shared_ptr<Linear> a_gate_;
  std::shared_ptr<Linear> b_;
  std::shared_ptr<Linear> b_gate_;
  std::shared_ptr<Linear> gate_;
  std::shared_ptr<Linear> output_;
};

// Triangle attention: around the "starting" node for kRows, and the "ending" node for kColumns.
class TriangleAttention : public ShardedModule {
 public:
  TriangleAttention(AxialAttention::Within through, AxialAttentionSizes sizes, Group tensor = {},
                    Kernels kernels = Kernels::kFast);

  at::Tensor forward(const at::Tensor& pair, const Sharding& held,
                     const at::Tensor& mask = {}) const;

  // The two halves of forward, for a caller that fuses its residual add into the norm.
  const LayerNorm& norm() const { return *norm_; }
  at::Tensor AfterNorm(const at::Tensor& x, const Sharding& held, const at::Tensor& mask) const;

 private:
  AxialAttention::Within through_;
  int64_t heads_;
  std::shared_ptr<LayerNorm> norm_;
  std::shared_ptr<Linear> bias_;
  std::shared_ptr<AxialAttention> attention_;
};

}  // namespace tessera
