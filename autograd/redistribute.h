// Reshards a tensor, with whatever collectives that takes.
//
//   const Sharding by_sequence({batch, length, dim}, group, Placement::Split(1));
//   x = Redistribute(x, by_sequence, by_sequence.With(group, Placement::Copied()));
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <vector>

#include "parallel/sharding.h"

namespace tessera {

// `from` and `to` must have the same whole shape and the same groups in the same order. It is a
// differentiable collective, and costs nothing along axes where the two agree.
at::Tensor Redistribute(const at::Tensor& x, const Sharding& from, const Sharding& to);

// Prepares a replicated `weight`, which spans the last dim of a tensor sharded as `use`, for use
// with this rank's shard of that tensor. It slices the weight if the last dim is sharded, and adds
// the backward collectives that give every rank the weight's full gradient.
at::Tensor AlignWith(const at::Tensor& weight, const Sharding& use);

// In this guard's scope, the gradients that AlignWith would sum over `group` one by one are summed
// in one all-reduce, after the backward of the whole scope. The weights must have one dtype.
class SummedTogether {
 public:
  SummedTogether(std::vector<at::Tensor> weights, Group group);
  SummedTogether(const SummedTogether&) = delete;
  SummedTogether& operator=(const SummedTogether&) = delete;
  ~SummedTogether();

 private:
  friend at::Tensor AlignWith(const at::Tensor& weight, const Sharding& use);

  Group group_;
  std::map<const c10::TensorImpl*, at::Tensor> copies_;
  const SummedTogether* outer_;
};

}  // namespace tessera
