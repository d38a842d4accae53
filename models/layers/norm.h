// Norms over the last dim of a tensor that may be split along others, as in sequence parallelism.
//
//   const Sharding by_sequence({length, batch, dim}, group, Placement::Split(0));
//   y = norm->forward(x, by_sequence);  // Still split.
//   const Sharding gathered = by_sequence.With(group, Placement::Replicated());
//   y = norm->forward(x, by_sequence, gathered);
//
// The result is a plain local tensor. Every rank gets the whole gradient of the weight and bias.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "autograd/ops/ops.h"
#include "models/layers/style.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

// Unless it is given a style, it works on its input as that comes.
class Norm : public ShardedModule, public Styled {
 public:
  absl::Status Restyle(const Style& style, const Group& group) override;
  bool splits_weight() const override { return false; }
  void EnableAsync() override {}

  // How its result is held if no more is asked for.
  Sharding Gives(const Sharding& from) const;

  // `x` is whole, or held as `from`. The result is held likewise, or as `to`.
  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& from) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& from, const Sharding& to) const;

 protected:
  bool has_style() const { return style_.has_value(); }

 private:
  virtual at::Tensor Normalize(const at::Tensor& x, const Sharding& sharding) const = 0;
  Sharding In(Style::Layout layout, const Sharding& from) const;
  Style::Layout OwnLayout() const;

  std::optional<Style> style_;
  Group group_;
};

class RmsNorm : public Norm {
 public:
  explicit RmsNorm(int64_t dim, double epsilon = 1e-5, Kernels kernels = Kernels::kFast);

  // x + branch, held as both are, and its norm, held as Gives says.
  std::pair<at::Tensor, at::Tensor> OfSum(const at::Tensor& x, const at::Tensor& branch,
                                          const Sharding& from) const;

 private:
  at::Tensor Normalize(const at::Tensor& x, const Sharding& sharding) const override;

  double epsilon_;
  Kernels kernels_;
  at::Tensor weight_;
};

class LayerNorm : public Norm {
 public:
  explicit LayerNorm(int64_t dim, double epsilon = 1e-5, Kernels kernels = Kernels::kFast);
  LayerNorm(int64_t dim, Kernels kernels) : LayerNorm(dim, 1e-5, kernels) {}

 private:
  at::Tensor Normalize(const at::Tensor& x, const Sharding& sharding) const override;

  double epsilon_;
  Kernels kernels_;
  at::Tensor weight_;
  at::Tensor bias_;
};

}  // namespace tessera
