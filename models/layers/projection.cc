#include "models/layers/projection.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <iterator>
#include <span>

#include "autograd/collectives.h"
#include "autograd/matmul.h"
#include "autograd/redistribute.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

// A local tensor and its sharding.
struct ShardedTensor {
  void MoveTo(const Group& group, Placement placement) {
    const Sharding next = sharding.With(group, placement);
    local = Redistribute(local, sharding, next);
    sharding = next;
  }

  at::Tensor local;
  Sharding sharding;
};

// Returns the size, before `group` shards it, of the dim that `group` shards. Returns nullopt if
// there is no such dim, if it is the feature dim, or if an inner axis shards it again.
std::optional<int64_t> SequenceLength(const Sharding& held, const Group& group) {
  const Placement placement = held.Along(group);
  if (group.size() == 1 || !placement.is_split() ||
      placement.dim + 1 == std::ssize(held.whole_shape())) {
    return std::nullopt;
  }
  size_t axis = held.axes().size() - 1;
  while (held.axes()[axis].placement != placement) --axis;
  if (held.axes()[axis].group.world_ranks() != group.world_ranks()) return std::nullopt;
  return held.LengthAt(axis, placement.dim);
}

Tensors WithBiases(Tensors products, const Tensors& biases) {
  for (size_t i = 0; i < products.size(); ++i) {
    if (biases[i].defined()) products[i] = products[i] + biases[i];
  }
  return products;
}

bool AreAlike(const Projection& a, const Projection& b) {
  return a.style.split == b.style.split && a.style.input == b.style.input && a.async == b.async &&
         a.matmul.IsLike(b.matmul);
}

// Applies projections that satisfy AreAlike to one input.
class Application {
 public:
  Application(std::span<const Projection> projections, const at::Tensor& x, const Sharding& from,
              Placement to)
      : projections_(projections),
        first_(projections[0]),
        group_(first_.group),
        input_{x, from.Spanning(group_)},
        features_(Placement::Split(x.dim() - 1)),
        to_(input_.sharding.With(group_, to).Along(group_)) {}

  Tensors Run() {
    const Style& style = first_.style;
    // A column-wise layer gathers its input anyway, with a cheaper backward (a reduce-scatter).
    if (style.input && (style.split != Style::kColumnWise || style.input != Style::kWhole)) {
      input_.MoveTo(group_, PlacementOf(*style.input));
    }
    Tensors results;
    if (style.split == Style::kRowWise) {
      input_.MoveTo(group_, features_);
      for (const Projection& projection : projections_) {
        results.push_back(Deliver(projection, RowWise(projection)));
      }
      return results;
    }
    const bool by_column = style.split == Style::kColumnWise;
    const Placement shared =
        PlacementOf(style.split == Style::kSequenceParallel ? Style::kBySequence : Style::kWhole);
    results =
        Matmuls(by_column ? Placement::Copied() : shared, input_.sharding.With(group_, shared));
    for (size_t i = 0; i < results.size(); ++i) {
      const Projection& projection = projections_[i];
      if (by_column && projection.own_outputs) continue;
      results[i] =
          Deliver(projection, {results[i], Output(projection, by_column ? features_ : shared)});
    }
    return results;
  }

 private:
  // The sequence is the dim that the input has split, or else the one that the caller wants split.
  Placement PlacementOf(Style::Layout layout) const {
    const bool from_input =
        input_.sharding.Along(group_).is_split() && input_.sharding.Along(group_) != features_;
    return Style::PlacementOf(
        layout, from_input ? input_.sharding : input_.sharding.With(group_, to_), group_);
  }

  Sharding Output(const Projection& projection, Placement placement) const {
    return input_.sharding.Resized(-1, projection.outputs).With(group_, placement);
  }

  // The result is resharded twice: to the style's output layout, and then as the caller asked.
  Placement StyleOutputPlacement(const Projection& projection) const {
    return projection.style.output ? PlacementOf(*projection.style.output)
                                   : FinalPlacement(projection);
  }
  Placement FinalPlacement(const Projection& projection) const {
    return projection.own_outputs && to_ == features_ ? Placement::Copied() : to_;
  }

  at::Tensor Deliver(const Projection& projection, ShardedTensor result) const {
    result.MoveTo(group_, StyleOutputPlacement(projection));
    result.MoveTo(group_, FinalPlacement(projection));
    if (!projection.own_outputs || to_ != features_) return result.local;
    return result.local.narrow(-1, projection.own_outputs->begin, projection.own_outputs->size());
  }

  // Prepares a parameter for this rank's part of the work, which is sharded as `sharers`.
  at::Tensor Prepare(const Projection& projection, at::Tensor parameter,
                     const Sharding& sharers) const {
    TORCH_CHECK(!sharers.Splits(-1), "Only a linear layer's own group may split its features");
    if (!parameter.defined()) return parameter;
    if (projection.own_outputs && projection.style.split == Style::kColumnWise) {
      parameter = Copy(parameter, group_)
                      .narrow(0, projection.own_outputs->begin, projection.own_outputs->size());
    }
    return AlignWith(parameter, sharers);
  }

  // Where the ranks split the weight, each gets only a part of the gradient of the adapter's other
  // factor, which it holds whole.
  ops::LowRank PrepareAdapter(const Projection& projection, const Sharding& sharers) const {
    const auto& [a, b, scale] = projection.adapter;
    if (!a.defined()) return {};
    const Style::Split split = projection.style.split;
    return {AlignWith(split == Style::kColumnWise ? Copy(a, group_) : a, sharers),
            Prepare(projection, split == Style::kRowWise ? Copy(b, group_) : b, sharers), scale};
  }

  // An adapter's update beside an overlapped matmul. Only its narrow hidden features are resharded:
  // from `from` to `to` along the group.
  at::Tensor AdapterAcross(const ops::LowRank& adapter, Placement from, Placement to) const {
    const Kernels kernels = first_.matmul.kernels;
    ShardedTensor hidden{ops::Linear(input_.local, adapter.a, {}, kernels) * adapter.scale,
                         input_.sharding.Resized(-1, adapter.a.size(0)).With(group_, from)};
    hidden.MoveTo(group_, to);
    return ops::Linear(hidden.local, adapter.b, {}, kernels);
  }

  // Reshards the input to `taken`, and returns the matmuls with their biases added.
  Tensors Matmuls(Placement taken, const Sharding& sharers) {
    const std::optional<int64_t> length = first_.async && taken == Placement::Copied()
                                              ? SequenceLength(input_.sharding, group_)
                                              : std::nullopt;
    if (!length) input_.MoveTo(group_, taken);
    Tensors weights;
    Tensors biases;
    std::vector<ops::LowRank> adapters;
    for (const Projection& projection : projections_) {
      weights.push_back(Prepare(projection, projection.weight, sharers));
      biases.push_back(Prepare(projection, projection.bias, sharers));
      adapters.push_back(PrepareAdapter(projection, sharers));
    }
    if (!length) return Multiply(weights, biases, adapters);
    input_.sharding.CheckLocal(input_.local);
    const Placement held = input_.sharding.Along(group_);
    Tensors results = WithBiases(
        GatherMatmul(input_.local, weights, held.dim, *length, group_, first_.matmul), biases);
    for (size_t i = 0; i < results.size(); ++i) {
      if (adapters[i].defined()) results[i] = results[i] + AdapterAcross(adapters[i], held, taken);
    }
    return results;
  }

  Tensors Multiply(const Tensors& weights, const Tensors& biases,
                   const std::vector<ops::LowRank>& adapters) const {
    return MultiplyLocally(input_.local, weights, biases, first_.matmul, adapters);
  }

  // The bias is added once, after the sum over ranks.
  ShardedTensor RowWise(const Projection& projection) const {
    const Sharding sharers = input_.sharding.With(group_, Placement::Replicated());
    const at::Tensor weight = Prepare(projection, projection.weight, sharers);
    const ops::LowRank adapter = PrepareAdapter(projection, sharers);
    const Placement stop = StyleOutputPlacement(projection);
    const Sharding summed = Output(projection, stop);
    if (group_.size() == 1 && projection.bias.defined()) {
      return {Multiply({weight}, {AlignWith(projection.bias, summed)}, {adapter})[0], summed};
    }
    at::Tensor y;
    if (projection.async && SequenceLength(summed, group_)) {
      y = MatmulReduceScatter(input_.local, weight, stop.dim, group_, projection.matmul);
      if (adapter.defined()) y = y + AdapterAcross(adapter, Placement::Partial(), stop);
    } else {
      y = Redistribute(Multiply({weight}, Tensors(1), {adapter})[0],
                       Output(projection, Placement::Partial()), summed);
    }
    return {projection.bias.defined() ? y + AlignWith(projection.bias, summed) : y, summed};
  }

  std::span<const Projection> projections_;
  const Projection& first_;
  const Group& group_;
  ShardedTensor input_;
  Placement features_;
  Placement to_;
};

}  // namespace

Placement Projection::Gives(const Sharding& from) const {
  Style::Layout own = style.split == Style::kSequenceParallel ? Style::kBySequence : Style::kWhole;
  if (style.splits_weight()) own = Style::kByFeature;
  return Style::PlacementOf(style.output.value_or(own), from, group);
}

Tensors MultiplyLocally(const at::Tensor& x, const Tensors& weights, const Tensors& biases,
                        const MatmulOptions& options, const std::vector<ops::LowRank>& adapters) {
  if (!options.fp8) return ops::Linears(x, weights, biases, options.kernels, adapters);
  Tensors results = WithBiases(Matmul(x, weights, options), biases);
  for (size_t i = 0; i < adapters.size(); ++i) {
    if (!adapters[i].defined()) continue;
    results[i] = results[i] + ops::LowRankProduct(x, adapters[i], options.kernels);
  }
  return results;
}

Tensors Project(std::vector<Projection> projections, const at::Tensor& x, const Sharding& from,
                Placement to) {
  const bool by_feature = to == Placement::Split(-1) || to == Placement::Split(x.dim() - 1);
  for (Projection& projection : projections) {
    // Overlapping outputs cannot be gathered. Each rank also has only a partial sum of their
    // gradient, whereas fp8 must quantize the full sum. Both cases run replicated.
    Style& style = projection.style;
    const bool stays_split =
        by_feature && style.output.value_or(Style::kByFeature) == Style::kByFeature;
    if (!projection.own_outputs) continue;
    if (stays_split) style.output.reset();
    if (style.split == Style::kColumnWise && (!stays_split || projection.matmul.fp8)) {
      style.split = Style::kReplicated;
    }
  }
  Tensors results;
  for (std::span<const Projection> rest = projections; !rest.empty();) {
    const size_t alike =
        std::ranges::find_if_not(rest,
                                 [&](const Projection& next) { return AreAlike(rest[0], next); }) -
        rest.begin();
    std::ranges::move(Application(rest.first(alike), x, from, to).Run(),
                      std::back_inserter(results));
    rest = rest.subspan(alike);
  }
  return results;
}

}  // namespace tessera
