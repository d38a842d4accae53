// AlphaFold2's outer product mean, which turns an MSA, [batch, sequences, residues, channels], into
// an update of the pair representation. See grid.h.
#pragma once

#include <cstdint>
#include <memory>

#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/sharded_module.h"

namespace tessera {

class OuterProductMean : public ShardedModule {
 public:
  OuterProductMean(int64_t msa_dim, int64_t hidden_dim, int64_t pair_dim,
                   Kernels kernels = Kernels::kFast);

  // The residues may be sharded, which shards the rows of the result,
  // [batch, residues, residues, pair_dim]. As in AlphaFold2's code, though not its paper, the sum
  // over sequences goes through the output layer, including its bias, before it is divided by their
  // number.
  at::Tensor forward(const at::Tensor& msa, const Sharding& held,
                     const at::Tensor& mask = {}) const;

  // The two halves of forward, for a caller that fuses its residual add into the norm.
  const LayerNorm& norm() const { return *norm_; }
  at::Tensor AfterNorm(const at::Tensor& x, const Sharding& held, const at::Tensor& mask) const;
  std::vector<ops::OpUse> Ops() const override { return {{ops::Op::kTranspose}}; }

 private:
  Kernels kernels_;
  std::shared_ptr<LayerNorm> norm_;
  std::shared_ptr<Linear> left_;
  std::shared_ptr<Linear> right_;
  std::shared_ptr<Linear> output_;
};

}  // namespace tessera
