// The router of a mixture of experts: it scores the experts for each token, chooses the top k, and
// gives their results' weights, the gates. It works in at least float32, and never in fp8, where
// coarse logits would tie.
#pragma once

#include <cstdint>
#include <vector>

#include "autograd/ops/experts.h"
#include "models/layers/linear.h"
#include "models/sharded_module.h"
#include "parallel/sharding.h"

namespace tessera {

// The defaults are Mixtral's.
struct RouterOptions {
  enum class Scores : uint8_t { kSoftmax, kSigmoid };

  Scores scores = Scores::kSoftmax;
  bool normalize_gates = true;  // Scales a token's gates to a sum of 1.
  double gate_scale = 1;        // Multiplies them after that.
  // Group-limited routing: the experts form `groups` equal groups, ranked by the sum of their two
  // best scores. A token chooses only from the best `top_groups`.
  int64_t groups = 1;
  int64_t top_groups = 1;
  bool bias = false;  // A trained bias on the logits.
};

class Router : public ShardedModule {
 public:
  Router(int64_t dim, int64_t experts, int64_t top_k, const RouterOptions& router,
         const LinearOptions& options);

  // Maps `x` [..., dim], sharded as `held`, to [..., experts].
  at::Tensor Logits(const at::Tensor& x, const Sharding& held) const;

  // If `selection_bias` [experts] is defined, it is added to the scores for the choice alone. If
  // `choices` is defined, it dictates the choice.
  ops::Routing Route(const at::Tensor& logits, const at::Tensor& selection_bias,
                     at::Tensor choices) const;

  std::vector<ops::OpUse> Ops() const override { return {{ops::Op::kMatmul}, {ops::Op::kRouting}}; }

 private:
  at::Tensor Choose(at::Tensor scores) const;

  int64_t top_k_;
  RouterOptions options_;
  Kernels kernels_;
  at::Tensor weight_;
  at::Tensor bias_;  // May be undefined.
};

}  // namespace tessera
