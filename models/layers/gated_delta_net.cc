#include "models/layers/gated_delta_net.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "autograd/context_recurrence.h"
#include "autograd/ops/convolution.h"

namespace tessera {

// It is [channels, 1, taps], and starts with the variance, of a depthwise torch.nn.Conv1d.
class GatedDeltaNet::ConvolutionWeight : public ShardedModule {
 public:
  ConvolutionWeight(int64_t channels, int64_t taps, const Group& group)
      : weight_(AddParameter("weight", Sharding({channels, 1, taps}, group, Placement::Split(0)),
                             {.deviation = 1 / std::sqrt(3 * static_cast<double>(taps))})) {}

  at::Tensor Taps() const {
    CheckReady();
    return weight_.squeeze(1);
  }

 private:
  at::Tensor weight_;
};

GatedDeltaNet::GatedDeltaNet(const DeltaNetSizes& sizes, DeltaNetGroups groups,
                             const LinearOptions& options, double norm_epsilon)
    : sizes_(sizes), groups_(std::move(groups)), kernels_(options.kernels) {
  const auto [dim, key_heads, heads, key_dim, value_dim, conv_size] = sizes;
  const Group& tensor = groups_.tensor;
  TORCH_CHECK(key_heads > 0 && key_heads % tensor.size() == 0 && heads % key_heads == 0,
              "A Gated DeltaNet needs its key heads (", key_heads,
              ") to be a multiple of its ranks (", tensor.size(), "), and its value heads (", heads,
              ") to be a multiple of those");
  // The means and deviations of Mamba-2's A from 1 to 16 and step from 0.001 to 0.1, in logarithms.
  // So some heads start with a memory of a few tokens, and some of hundreds.
  const Sharding by_head({heads}, tensor, Placement::Split(0));
  a_log_ = AddParameter("A_log", by_head, {.mean = 1.96, .deviation = 0.67});
  dt_bias_ = AddParameter("dt_bias", by_head, {.mean = -4.6, .deviation = 1.33});

  const std::array<std::pair<std::string, int64_t>, 6> inputs = {{{"q", key_heads * key_dim},
                                                                  {"k", key_heads * key_dim},
                                                                  {"v", heads * value_dim},
                                                                  {"z", heads * value_dim},
                                                                  {"b", heads},
                                                                  {"a", heads}}};
  for (const auto& [name, width] : inputs) {
    in_projs_.push_back(register_module(
        "in_proj_" + name, std::make_shared<ColumnParallelLinear>(dim, width, tensor, options)));
  }
  for (size_t i = 0; i < convolutions_.size(); ++i) {
    convolutions_[i] =
        register_module("conv1d_" + inputs[i].first,
                        std::make_shared<ConvolutionWeight>(inputs[i].second, conv_size, tensor));
  }
  norm_ = register_module("norm", std::make_shared<RmsNorm>(value_dim, norm_epsilon, kernels_));
  out_proj_ = register_module(
      "out_proj", std::make_shared<RowParallelLinear>(heads * value_dim, dim,
                                                      groups_.output.value_or(tensor), options));
}

at::Tensor GatedDeltaNet::forward(const at::Tensor& x, const Sharding& from, const Sharding& stream,
                                  const Sequence& sequence, const Regrouping& output) const {
  CheckReady();
  const Group& tensor = groups_.tensor;
  std::vector<Projection> projections;
  projections.reserve(in_projs_.size());
  for (const auto& layer : in_projs_) projections.push_back(layer->AsProjection());
  // Each is [batch, sequence, this rank's heads times their width].
  const Tensors y = Project(std::move(projections), x, from, Placement::Split(-1));
  const Tensors qkv = Convolve({y[0], y[1], y[2]}, sequence);

  const at::ScalarType wide = at::toOpMathType(x.scalar_type());
  at::Tensor log_decay = -a_log_.to(wide).exp() * at::softplus(y[5].to(wide) + dt_bias_.to(wide));
  if (sequence.positions.defined()) {
    log_decay = log_decay.masked_fill(sequence.positions.eq(0).unsqueeze(2),
                                      -std::numeric_limits<double>::infinity());
  }
  const auto in_heads = [](const at::Tensor& features, int64_t width) {
    return features.unflatten(2, {features.size(2) / width, width});
  };
  const at::Tensor mixed = ContextDeltaRule(
      {in_heads(qkv[0], sizes_.key_dim), in_heads(qkv[1], sizes_.key_dim),
       in_heads(qkv[2], sizes_.value_dim), log_decay, y[4].to(wide).sigmoid()},
      groups_.context, kernels_, sequence.cache != nullptr ? &sequence.cache->state : nullptr);

  const Sharding by_head(Resized(mixed.sizes(), 2, sizes_.value_heads), tensor,
                         Placement::Split(2));
  const at::Tensor gated =
      ops::Glu(Activation::kSilu, y[3], norm_->forward(mixed, by_head).flatten(2), kernels_);
  const Sharding by_feature =
      stream.Resized(-1, sizes_.value_heads * sizes_.value_dim).With(tensor, Placement::Split(-1));
  return output.Leave(
      out_proj_->forward(output.Enter(gated, by_feature), output.Inside(stream),
                         output.Inside(by_feature).Along(groups_.output.value_or(tensor))));
}

Tensors GatedDeltaNet::Convolve(Tensors qkv, const Sequence& sequence) const {
  const bool has_earlier_tokens = groups_.context.size() > 1 || sequence.cache != nullptr;
  const int64_t edge = has_earlier_tokens ? sizes_.conv_size - 1 : 0;
  at::Tensor positions = sequence.positions;
  if (edge > 0) {
    qkv = WithEdges(qkv, edge, sequence.length, groups_.context,
                    sequence.cache != nullptr ? &sequence.cache->edge : nullptr);
    if (positions.defined()) positions = at::constant_pad_nd(positions, {edge, 0});
  }
  for (size_t i = 0; i < qkv.size(); ++i) {
    qkv[i] = ops::CausalConvolution(qkv[i], convolutions_[i]->Taps(), positions, kernels_);
    if (edge > 0) qkv[i] = qkv[i].slice(1, edge);
  }
  return qkv;
}

std::vector<ops::OpUse> GatedDeltaNet::Ops() const {
  return {{ops::Op::kConvolution}, {ops::Op::kDeltaRule, sizes_.key_dim}, {ops::Op::kGate}};
}

}  // namespace tessera
