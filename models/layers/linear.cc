#include "models/layers/linear.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "autograd/redistribute.h"

namespace tessera {
namespace {

// One of an adapter's two matrices: the layer's weight, with `rank` in place of the size of `dim`.
class AdapterFactor : public ShardedModule {
 public:
  AdapterFactor(const Sharding& layer, int64_t dim, int64_t rank, Init init)
      : weight_(AddParameter(
            "weight", layer.Unsplit(dim, Placement::Replicated()).Resized(dim, rank), init)) {}

  const at::Tensor& weight() const { return weight_; }

 private:
  at::Tensor weight_;
};

}  // namespace

LinearBase::LinearBase(int64_t in, int64_t out, const LinearOptions& options)
    : matmul_{options.kernels},
      weight_(AddParameter("weight", Sharding({out, in}), {.deviation = options.init_std})) {
  if (options.bias) bias_ = AddParameter("bias", Sharding({out}), {});
}

void LinearBase::AddAdapter(int64_t rank, double scale) {
  const Sharding sharding = ListParameters(*this).at(0).sharding;
  // The variance of PEFT's uniform distribution.
  const Init random{.deviation = 1 / std::sqrt(3 * static_cast<double>(sharding.whole_shape()[1]))};
  adapter_ = {register_module("lora_A", std::make_shared<AdapterFactor>(sharding, 0, rank, random))
                  ->weight(),
              register_module("lora_B", std::make_shared<AdapterFactor>(sharding, 1, rank, Init()))
                  ->weight(),
              scale};
  uses_adapter_ = true;
}

std::vector<ops::OpUse> LinearBase::Ops() const {
  using enum ops::Op;
  if (!matmul_.fp8) return {{kMatmul}, {kGradientSum}};
  std::vector<ops::OpUse> uses = {{kFp8Cast}, {kFp8Matmul}, {kTranspose}};
  if (adapter_.defined()) uses.push_back({kMatmul});
  return uses;
}

at::Tensor Linear::forward(const at::Tensor& x, const Sharding& held) const {
  return Together({this}, x, held)[0];
}

std::vector<at::Tensor> Linear::Together(const std::vector<const Linear*>& layers,
                                         const at::Tensor& x, const Sharding& held) {
  TORCH_CHECK(!held.Splits(-1), "Only a linear layer's own group may split its features");
  const MatmulOptions& options = layers.at(0)->matmul();
  std::vector<at::Tensor> results;
  if (std::ranges::any_of(layers,
                          [&](const Linear* layer) { return !layer->matmul().IsLike(options); })) {
    for (const Linear* layer : layers) results.push_back(layer->forward(x, held));
    return results;
  }
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
  std::vector<ops::LowRank> adapters;
  for (const Linear* layer : layers) {
    layer->CheckReady();
    weights.push_back(AlignWith(layer->weight(), held));
    biases.push_back(layer->bias().defined() ? AlignWith(layer->bias(), held) : at::Tensor());
    ops::LowRank& adapter = adapters.emplace_back(layer->adapter());
    if (!adapter.defined()) continue;
    adapter.a = AlignWith(adapter.a, held);
    adapter.b = AlignWith(adapter.b, held);
  }
  return MultiplyLocally(x, weights, biases, options, adapters);
}

ParallelLinear::ParallelLinear(int64_t in, int64_t out, Group group, const Style& style,
                               LinearOptions options, std::optional<Range> own_outputs)
    : LinearBase(in, out, options),
      in_(in),
      out_(out),
      group_(std::move(group)),
      style_(style),
      own_outputs_(own_outputs) {
  ShardParameters();
}

absl::Status ParallelLinear::Restyle(const Style& style, const Group&) {
  style_ = style;
  ShardParameters();
  return absl::OkStatus();
}

void ParallelLinear::ShardParameters() {
  const bool by_output = style_.split == Style::kColumnWise && !own_outputs_;
  const Placement outputs = by_output ? Placement::Split(0) : Placement::Replicated();
  Reshard(weight(), Sharding({out_, in_}, group_,
                             style_.split == Style::kRowWise ? Placement::Split(1) : outputs));
  if (bias().defined()) Reshard(bias(), Sharding({out_}, group_, outputs));
}

Projection ParallelLinear::AsProjection() const {
  CheckReady();
  return {weight(), bias(), out_, group_, style_, matmul(), async_, own_outputs_, adapter()};
}

at::Tensor ColumnParallelLinear::forward(const at::Tensor& x) const {
  return forward(x, Sharding(x.sizes().vec(), group(), Placement::Replicated()));
}

at::Tensor ColumnParallelLinear::forward(const at::Tensor& x, const Sharding& from) const {
  return Project({AsProjection()}, x, from, Placement::Split(-1))[0];
}

at::Tensor RowParallelLinear::forward(const at::Tensor& x) const {
  std::vector<int64_t> shape = x.sizes().vec();
  shape.back() = out();
  return forward(x, Sharding(shape, group(), Placement::Replicated()));
}

at::Tensor RowParallelLinear::forward(const at::Tensor& x, const Sharding& to,
                                      Placement from) const {
  return Project({AsProjection()}, x, to.Resized(-1, in()).With(group(), from),
                 to.Along(group()))[0];
}

}  // namespace tessera
