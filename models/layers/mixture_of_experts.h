// A feed-forward layer in which a Router sends each token to its top k experts, and mixes their
// results. With the default options it is Mixtral's.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "autograd/dispatch.h"
#include "models/layers/experts.h"
#include "models/layers/linear.h"
#include "models/layers/router.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct MixtureSizes {
  int64_t dim = 0;
  int64_t hidden_dim = 0;  // Of each expert.
  int64_t experts = 0;
  int64_t top_k = 0;
};

struct MixtureVariant {
  RouterOptions router;
  Activation activation = Activation::kSilu;
  // Gives the layer a buffer "selection_bias", which is added to the scores when choosing experts.
  bool has_selection_bias = false;
};

// Load statistics, each summed over the sequences. Each is computed over a whole sequence,
// so no layout changes them.
struct ExpertLoad {
  // Computes them from this rank's shard of the router's `probabilities` [batch, sequence, experts]
  // and `choices` [batch, sequence, k]. It is a collective of both groups, which shard the
  // sequence.
  static ExpertLoad Of(const at::Tensor& probabilities, const at::Tensor& choices,
                       const Group& tensor, const Group& context);

  // The load-balancing loss: the number of experts, times the sum over experts of their share of
  // the choices times their mean probability. It is 1 for an even load. Only this field has a
  // gradient.
  at::Tensor balance;
  at::Tensor busiest;  // The busiest expert's share of the choices, relative to an even share.
  at::Tensor idle;     // The fraction of the experts that no token chose.
  at::Tensor counts;   // [batch, experts], not summed: how many tokens chose each expert.
};

class MixtureOfExperts : public ShardedModule {
 public:
  struct Output {
    at::Tensor y;
    ExpertLoad load;
    at::Tensor z_loss;  // If asked for: the sum over tokens of the router's squared log-sum-exp.
  };

  // `tensor` and `context` are the groups that shard the residual stream.
  MixtureOfExperts(const MixtureSizes& sizes, const ExpertGroups& groups, Group tensor = {},
                   Group context = {}, LinearOptions options = {},
                   const MixtureVariant& variant = {});

  // `x` is [batch, sequence, dim], sharded as `from`, and the result is sharded as `stream`. Both
  // shardings describe this rank's context-parallel part of the sequence. For `meanwhile` see
  // Dispatch::Send.
  Output forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                 const std::function<void()>& meanwhile = nullptr) const;

  void ComputeZLoss() { computes_z_loss_ = true; }

  // Balances the load without a loss, as DeepSeek-V3 does: moves each expert's selection bias by
  // `rate`, up if its entry of `counts` [experts] is below the mean, and down if it is above.
  void UpdateSelectionBias(const at::Tensor& counts, double rate) const;

  // Lets the `verify` command send the tokens of two runs to the same experts. The hook gets the
  // router's choices, [batch, local positions, k], and the offset of this rank's positions in the
  // whole sequence. It returns the choices to use.
  using RoutingHook = std::function<at::Tensor(const at::Tensor& choices, int64_t first_position)>;
  void SetRoutingHook(RoutingHook hook) { routing_hook_ = std::move(hook); }

 private:
  // Returns the offset of this rank's first token in the whole sequence. `length` is the size of
  // this rank's context-parallel part. It is a collective of the context group.
  int64_t FirstPosition(int64_t length) const;

  Group tensor_;
  Group context_;
  std::shared_ptr<Router> router_;
  std::shared_ptr<Experts> experts_;
  at::Tensor selection_bias_;  // May be undefined.
  RoutingHook routing_hook_;
  bool computes_z_loss_ = false;
};

}  // namespace tessera
