// Mixtral's feed-forward layer: a router sends each token to its top k experts, and mixes their
// results by their probabilities, scaled to a sum of 1.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "autograd/dispatch.h"
#include "models/layers/experts.h"
#include "models/layers/linear.h"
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

// Scalars, each summed over the sequences. A sequence counts as a whole, so no layout changes them.
struct ExpertLoad {
  // From this rank's part of the router's `probabilities` [batch, sequence, experts] and of its
  // `choices` [batch, sequence, k]. The two groups split the sequence.
  static ExpertLoad Of(const at::Tensor& probabilities, const at::Tensor& choices,
                       const Group& tensor, const Group& context);

  // The number of experts, times the sum over them of the share of the choices times the mean
  // probability. It is 1 if the load is even, and it alone has a gradient.
  at::Tensor balance;
  at::Tensor busiest;  // The largest share, over the even one.
  at::Tensor idle;     // The fraction of the experts that no token chose.
};

class MixtureOfExperts : public ShardedModule {
 public:
  struct Output {
    at::Tensor y;
    ExpertLoad load;
  };

  // `tensor` and `context` are those of the residual stream.
  MixtureOfExperts(const MixtureSizes& sizes, const ExpertGroups& groups, Group tensor = {},
                   Group context = {}, LinearOptions options = {});

  // [batch, sequence, dim], from `from` to `stream`, which cover this rank's part of the context.
  Output forward(const at::Tensor& x, const Sharding& from, const Sharding& stream) const;

  // Lets `verify` send the tokens of two runs to the same experts. The hook gets the router's
  // choices, [batch, own positions, k], and where this rank's positions begin in the whole
  // sequence. It returns the choices to use.
  using RoutingHook = std::function<at::Tensor(const at::Tensor& choices, int64_t first_position)>;
  void SetRoutingHook(RoutingHook hook) { routing_hook_ = std::move(hook); }

 private:
  class Router;

  // A collective of the context group, whose part of the sequence on this rank has `length`.
  int64_t FirstPosition(int64_t length) const;

  int64_t top_k_;
  Kernels kernels_;
  Group tensor_;
  Group context_;
  std::shared_ptr<Router> router_;
  std::shared_ptr<Experts> experts_;
  RoutingHook routing_hook_;
};

}  // namespace tessera
