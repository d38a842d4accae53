// RMSNorm and LayerNorm over the last dim of a tensor that may be sharded along other dims, as in
// sequence parallelism.
//
//   const Sharding by_sequence({length, batch, dim}, group, Placement::Split(0));
//   y = norm->forward(x, by_sequence);  // Still split.
//   const Sharding gathered = by_sequence.With(group, Placement::Replicated());
//   y = norm->forward(x, by_sequence, gathered);
//
// The result is a plain local tensor. Every rank gets the full gradient of the weight and bias.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "autograd/ops/ops.h"
#include "models/layers/style.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

// Unless it is given a Style, a norm computes on its input in whatever sharding that arrives.
class Norm : public ShardedModule, public Styled {
 public:
  absl::Status Restyle(const Style& style, const Group& group) override;
  bool splits_weight() const override { return false; }
  void EnableAsync() override {}

  // The sharding that the norm naturally produces for an input sharded as `from`.
  Sharding Gives(const Sharding& from) const;

  // `x` is unsharded, or sharded as `from`. The result is sharded likewise, or as `to`.
  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& from) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& from, const Sharding& to) const;

  // A fused add and norm. Returns the residual x + branch, sharded as `from` like both terms, and
  // its norm, sharded as `to` or else as Gives(from). `branch` may be undefined. Continuing with
  // the returned residual rather than `x` saves passes over memory.
  std::pair<at::Tensor, at::Tensor> OfSum(const at::Tensor& x, const at::Tensor& branch,
                                          const Sharding& from,
                                          const std::optional<Sharding>& to = {}) const;

  std::vector<ops::OpUse> Ops() const override {
    return {{ops::Op::kNorm, dim_}, {ops::Op::kGradientSum}};
  }

 protected:
  Norm(int64_t dim, bool centers, double epsilon, Kernels kernels, bool is_zero_centered = false);

 private:
  // The weight and the bias, prepared by AlignWith for an input sharded as `sharding`.
  std::pair<at::Tensor, at::Tensor> ParametersFor(const Sharding& sharding) const;
  at::Tensor Normalize(const at::Tensor& x, const Sharding& sharding) const;
  Sharding In(Style::Layout layout, const Sharding& from) const;
  Style::Layout OwnLayout() const;

  int64_t dim_;
  double epsilon_;
  Kernels kernels_;
  bool is_zero_centered_;
  at::Tensor weight_;
  at::Tensor bias_;  // Only LayerNorm has one.
  std::optional<Style> style_;
  Group group_;
};

class RmsNorm : public Norm {
 public:
  // A zero-centered norm multiplies by 1 + weight, as Gemma's does.
  explicit RmsNorm(int64_t dim, double epsilon = 1e-5, Kernels kernels = Kernels::kFast,
                   bool is_zero_centered = false)
      : Norm(dim, /*centers=*/false, epsilon, kernels, is_zero_centered) {}
};

class LayerNorm : public Norm {
 public:
  explicit LayerNorm(int64_t dim, double epsilon = 1e-5, Kernels kernels = Kernels::kFast)
      : Norm(dim, /*centers=*/true, epsilon, kernels) {}
  LayerNorm(int64_t dim, Kernels kernels) : LayerNorm(dim, 1e-5, kernels) {}
};

}  // namespace tessera
