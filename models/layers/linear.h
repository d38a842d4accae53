// Linear layers whose weight is split over a group. A column-parallel layer followed by a
// row-parallel one needs no collective between them.
//
//   y = down->forward(at::relu(up->forward(x)));                  // x and y are replicated.
//   y = down->forward(at::relu(up->forward(x, stream)), stream);  // Both are held as `stream`.
//
// Other axes of a Sharding may split any dim but the last.
#pragma once

#include <cstdint>
#include <optional>

#include "autograd/ops/ops.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct LinearOptions {
  bool bias = false;
  double init_std = 0.02;
  Kernels kernels = Kernels::kFast;
};

// Each rank has the whole weight, and gets its whole gradient.
class Linear : public ShardedModule {
 public:
  Linear(int64_t in, int64_t out, LinearOptions options = {});

  // [..., in] to [..., out]. The ranks share the work as they share a tensor that is held as
  // `held`.
  at::Tensor forward(const at::Tensor& x, const Sharding& held) const;

 private:
  Kernels kernels_;
  at::Tensor weight_;  // [out, in]
  at::Tensor bias_;    // [out]
};

// Each rank computes its SplitRange of the outputs.
class ColumnParallelLinear : public ShardedModule {
 public:
  // With `own_outputs`, this rank computes those instead. Ranks may then overlap, and each holds
  // the whole weight.
  ColumnParallelLinear(int64_t in, int64_t out, Group group, LinearOptions options = {},
                       std::optional<Range> own_outputs = {});

  // [..., in], replicated or held as `from`, to [..., out / tp].
  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& from) const;

 private:
  at::Tensor OwnRows(const at::Tensor& parameter) const;

  Group group_;
  Kernels kernels_;
  std::optional<Range> own_outputs_;
  at::Tensor weight_;  // [out / tp, in]
  at::Tensor bias_;    // [out / tp]
};

// Each rank has its SplitRange of the inputs. The bias is added once, after the sum over ranks.
class RowParallelLinear : public ShardedModule {
 public:
  RowParallelLinear(int64_t in, int64_t out, Group group, LinearOptions options = {});

  // [..., in / tp] to [..., out], replicated or held as `to`.
  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor forward(const at::Tensor& x, const Sharding& to) const;

 private:
  Group group_;
  Kernels kernels_;
  at::Tensor weight_;  // [out, in / tp]
  at::Tensor bias_;    // [out]
};

}  // namespace tessera
