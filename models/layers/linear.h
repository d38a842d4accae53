// Linear layers whose weight is sharded over a tensor group. A column-parallel layer followed by a
// row-parallel one needs no collective between them.
//
//   y = down->forward(at::relu(up->forward(x)));                  // x and y are replicated.
//   y = down->forward(at::relu(up->forward(x, stream)), stream);  // Both are sharded as `stream`.
//
// A Sharding's other axes may shard any dim but the last.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "autograd/matmul_options.h"
#include "autograd/ops/ops.h"
#include "models/layers/projection.h"
#include "models/layers/style.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct LinearOptions {
  bool bias = false;
  double init_std = 0.02;
  Kernels kernels = Kernels::kFast;
};

// The parameters and matmul options that all linear layers share.
class LinearBase : public ShardedModule {
 public:
  // Runs the layer's matmuls in fp8, with scales shared over this group. See MatmulOptions.
  void EnableFp8(const Group& scales) { matmul_.fp8 = scales; }
  bool uses_fp8() const { return matmul_.fp8.has_value(); }
  // Adds a LoRA adapter, whose parameters are "lora_A.weight" and "lora_B.weight", as in PEFT. It
  // starts as no change, and never runs in fp8. The layer must already have its final style.
  void AddAdapter(int64_t rank, double scale);
  void set_uses_adapter(bool uses) { uses_adapter_ = uses; }

  const at::Tensor& weight() const { return weight_; }
  std::vector<ops::OpUse> Ops() const override;

 protected:
  LinearBase(int64_t in, int64_t out, const LinearOptions& options);

  const MatmulOptions& matmul() const { return matmul_; }
  const at::Tensor& bias() const { return bias_; }
  ops::LowRank adapter() const { return uses_adapter_ ? adapter_ : ops::LowRank(); }

 private:
  MatmulOptions matmul_;
  at::Tensor weight_;  // This rank's shard of [out, in].
  at::Tensor bias_;    // This rank's shard of [out], or undefined.
  ops::LowRank adapter_;
  bool uses_adapter_ = false;
};

// A replicated layer: each rank has the whole weight, and gets its full gradient.
class Linear : public LinearBase {
 public:
  Linear(int64_t in, int64_t out, LinearOptions options = {}) : LinearBase(in, out, options) {}

  // Maps [..., in] to [..., out]. `held` says how the work is sharded over the ranks, and so over
  // which groups the weight's gradient is summed.
  at::Tensor forward(const at::Tensor& x, const Sharding& held) const;

  // Applies several layers to one input, which is faster than calling them one by one.
  static std::vector<at::Tensor> Together(const std::vector<const Linear*>& layers,
                                          const at::Tensor& x, const Sharding& held);
};

// A linear layer in any Style. To apply one or several to a tensor with any sharding, see Project.
class ParallelLinear : public LinearBase, public Styled {
 public:
  ParallelLinear(int64_t in, int64_t out, Group group, const Style& style,
                 LinearOptions options = {}, std::optional<Range> own_outputs = {});

  absl::Status Restyle(const Style& style, const Group& group) override;
  bool splits_weight() const override { return style_.splits_weight(); }
  void EnableAsync() override { async_ = true; }

  Projection AsProjection() const;

 protected:
  int64_t in() const { return in_; }
  int64_t out() const { return out_; }
  const Group& group() const { return group_; }

 private:
  void ShardParameters();

  int64_t in_;
  int64_t out_;
  Group group_;
  Style style_;
  std::optional<Range> own_outputs_;
  bool async_ = false;
};

// Each rank computes its SplitRange of the output features.
class ColumnParallelLinear : public ParallelLinear {
 public:
  // With `own_outputs`, this rank computes that range of outputs instead. The ranks' ranges may
  // then overlap, and each rank holds the whole weight.
  ColumnParallelLinear(int64_t in, int64_t out, const Group& group, LinearOptions options = {},
                       std::optional<Range> own_outputs = {})
      : ParallelLinear(in, out, group, {Style::kColumnWise}, options, own_outputs) {}

  // Maps [..., in], replicated or sharded as `from`, to [..., out / tp].
  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& from) const;
};

// Each rank has its SplitRange of the input features. The bias is added once, after the sum over
// ranks.
class RowParallelLinear : public ParallelLinear {
 public:
  RowParallelLinear(int64_t in, int64_t out, const Group& group, LinearOptions options = {})
      : ParallelLinear(in, out, group, {Style::kRowWise}, options) {}

  // Maps [..., in / tp], or an input placed as `from` along the group, to [..., out], replicated or
  // sharded as `to`.
  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& to,
                     Placement from = Placement::Split(-1)) const;
};

}  // namespace tessera
