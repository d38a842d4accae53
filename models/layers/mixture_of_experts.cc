#include "models/layers/mixture_of_experts.h"

#include <ATen/ATen.h>

#include <utility>

#include "autograd/collectives.h"
#include "autograd/ops/experts.h"
#include "autograd/redistribute.h"

namespace tessera {

ExpertLoad ExpertLoad::Of(const at::Tensor& probabilities, const at::Tensor& choices,
                          const Group& tensor, const Group& context) {
  const at::Tensor chosen = at::zeros_like(probabilities).scatter_(2, choices, 1);
  // [2, batch, experts]
  const at::Tensor sums =
      Reduce(Reduce(at::stack({chosen.sum(1), probabilities.sum(1)}), tensor), context);
  const at::Tensor counts = sums[0].detach();
  const at::Tensor all = counts.sum(1, /*keepdim=*/true);
  const at::Tensor load = counts / all * counts.size(1);
  return {.balance = (load * sums[1] / all).sum() * choices.size(2),
          .busiest = load.amax(1).sum(),
          .idle = counts.eq(0).to(counts.dtype()).mean(1).sum(),
          .counts = counts};
}

MixtureOfExperts::MixtureOfExperts(const MixtureSizes& sizes, const ExpertGroups& groups,
                                   Group tensor, Group context, LinearOptions options,
                                   const MixtureVariant& variant)
    : tensor_(std::move(tensor)),
      context_(std::move(context)),
      router_(
          register_module("gate", std::make_shared<Router>(sizes.dim, sizes.experts, sizes.top_k,
                                                           variant.router, options))),
      experts_(register_module(
          "experts", std::make_shared<Experts>(sizes.experts, sizes.dim, sizes.hidden_dim, groups,
                                               options, variant.activation))) {
  if (variant.has_selection_bias) {
    selection_bias_ = register_buffer("selection_bias", at::zeros({sizes.experts}));
  }
}

void MixtureOfExperts::UpdateSelectionBias(const at::Tensor& counts, double rate) const {
  selection_bias_.add_((counts.sum() - counts * counts.numel()).sign().to(at::kFloat), rate);
}

MixtureOfExperts::Output MixtureOfExperts::forward(const at::Tensor& x, const Sharding& from,
                                                   const Sharding& stream,
                                                   const std::function<void()>& meanwhile) const {
  const Sharding own = stream.With(tensor_, Placement::Split(1));
  const at::Tensor tokens = Redistribute(x, from, own);
  const at::Tensor logits = router_->Logits(tokens, own);
  at::Tensor forced;
  if (routing_hook_) {
    forced = routing_hook_(router_->Route(logits.detach(), selection_bias_, {}).choices,
                           FirstPosition(own.whole_shape()[1]));
  }
  const auto [probabilities, choices, gates] = router_->Route(logits, selection_bias_, forced);
  const at::Tensor y = experts_->forward(tokens.flatten(0, 1), choices.flatten(0, 1),
                                         gates.flatten(0, 1), meanwhile);
  Output output{Redistribute(y.view(tokens.sizes()), own, stream),
                ExpertLoad::Of(probabilities, choices, tensor_, context_)};
  if (computes_z_loss_) {
    output.z_loss = Reduce(Reduce(logits.logsumexp(-1).square().sum(), tensor_), context_);
  }
  return output;
}

int64_t MixtureOfExperts::FirstPosition(int64_t length) const {
  const at::Tensor whole = at::tensor(length);
  context_.AllReduce(whole);
  return context_.LocalRange(whole.item<int64_t>()).begin + tensor_.LocalRange(length).begin;
}

}  // namespace tessera
