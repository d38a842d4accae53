#include "models/layers/router.h"

#include <ATen/ATen.h>

#include <limits>

#include "autograd/redistribute.h"

namespace tessera {

Router::Router(int64_t dim, int64_t experts, int64_t top_k, const RouterOptions& router,
               const LinearOptions& options)
    : top_k_(top_k),
      options_(router),
      kernels_(options.kernels),
      weight_(AddParameter("weight", Sharding({experts, dim}), {.deviation = options.init_std})) {
  TORCH_CHECK(top_k >= 1 && top_k <= experts, "A token cannot choose ", top_k, " of ", experts,
              " experts");
  if (router.bias) bias_ = AddParameter("bias", Sharding({experts}), {});
}

at::Tensor Router::Logits(const at::Tensor& x, const Sharding& held) const {
  CheckReady();
  at::Tensor logits = ops::WideLinear(
      x, weight_, [&](const at::Tensor& weight) { return AlignWith(weight, held); }, kernels_);
  if (!bias_.defined()) return logits;
  return logits + AlignWith(bias_.to(logits.dtype()), held.Resized(-1, bias_.numel()));
}

at::Tensor Router::Choose(at::Tensor scores) const {
  if (options_.top_groups < options_.groups) {
    // [..., groups, experts in a group]
    scores = scores.unflatten(-1, {options_.groups, scores.size(-1) / options_.groups});
    const at::Tensor merits = std::get<0>(scores.topk(2)).sum(-1);
    const at::Tensor penalties =
        at::full_like(merits, -std::numeric_limits<double>::infinity())
            .scatter_(-1, std::get<1>(merits.topk(options_.top_groups)), 0);
    scores = (scores + penalties.unsqueeze(-1)).flatten(-2);
  }
  return std::get<1>(scores.topk(top_k_));
}

ops::Routing Router::Route(const at::Tensor& logits, const at::Tensor& selection_bias,
                           at::Tensor choices) const {
  const bool is_softmax = options_.scores == RouterOptions::Scores::kSoftmax;
  if (!choices.defined() && (selection_bias.defined() || options_.top_groups < options_.groups)) {
    const at::Tensor scores = is_softmax ? logits.detach().softmax(-1) : logits.detach().sigmoid();
    choices = Choose(selection_bias.defined() ? scores + selection_bias : scores);
  }
  // The softmax of the sigmoids' logarithms is the sigmoids, scaled to a sum of 1.
  ops::Routing routing = ops::Route(
      is_softmax ? logits : -at::softplus(-logits, 1, /*threshold=*/40), top_k_, choices, kernels_);
  if (!options_.normalize_gates) {
    routing.gates = is_softmax ? routing.probabilities.gather(-1, routing.choices)
                               : logits.gather(-1, routing.choices).sigmoid();
  }
  if (options_.gate_scale != 1) routing.gates = routing.gates * options_.gate_scale;
  return routing;
}

}  // namespace tessera
