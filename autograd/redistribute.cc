#include "autograd/redistribute.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "autograd/collectives.h"
#include "autograd/differentiable.h"

namespace tessera {
namespace {

thread_local const SummedTogether* summed_together = nullptr;

using Kind = Placement::Kind;

// Returns `x` on rank 0 and zeros elsewhere, so that a sum over the ranks counts it once.
at::Tensor KeepOnFirst(const at::Tensor& x, const Group& group) {
  return group.rank() == 0 ? x : at::zeros_like(x);
}

at::Tensor ToReplicated(const at::Tensor& x, Placement from, int64_t length, const Group& group) {
  if (from.kind == Kind::kSplit) return Gather(x, from.dim, length, group);
  if (from.kind == Kind::kPartial) return Reduce(x, group);
  if (from.kind == Kind::kReplicated) return x;
  return Differentiable("CopiedToReplicated", {x}, {x}, {}, [group](const Backward& in) {
    return Tensors{KeepOnFirst(in.grads[0], group)};
  })[0];
}

at::Tensor FromReplicated(const at::Tensor& x, Placement to, const Group& group) {
  if (to.kind == Kind::kSplit) return Scatter(x, to.dim, group);
  if (to.kind == Kind::kCopied) return Copy(x, group);
  if (to.kind == Kind::kReplicated) return x;
  return Differentiable("ReplicatedToPartial", {x}, {KeepOnFirst(x, group)}, {},
                        [](const Backward& in) { return in.grads; })[0];
}

// Changes the placement along one axis. No inner axis may shard a dim that this axis shards, before
// or after the change.
at::Tensor Convert(const at::Tensor& x, const Sharding& now, size_t axis, Placement to) {
  const auto& [group, from] = now.axes()[axis];
  if (from == to || group.size() == 1) return x;
  TORCH_CHECK(from.kind != Kind::kOwned && to.kind != Kind::kOwned,
              "Redistribute cannot change who owns a tensor");
  const int64_t length = from.is_split() ? now.LengthAt(axis, from.dim) : 0;
  if (from.is_split() && to.is_split()) return AllToAll(x, from.dim, length, to.dim, group);
  if (from.is_split() && to.kind == Kind::kCopied) return GatherPartial(x, from.dim, length, group);
  if (from.kind == Kind::kPartial && to.is_split()) return ReduceScatter(x, to.dim, group);
  if (from.kind == Kind::kCopied && to.is_split()) return group.LocalSlice(x, to.dim);
  return FromReplicated(ToReplicated(x, from, length, group), to, group);
}

bool SameGroup(const Sharding::Axis& a, const Sharding::Axis& b) {
  return a.group.world_ranks() == b.group.world_ranks();
}

}  // namespace

at::Tensor Redistribute(const at::Tensor& x, const Sharding& from, const Sharding& to) {
  from.CheckLocal(x);
  TORCH_CHECK(from.whole_shape() == to.whole_shape(), "Redistribute cannot turn shape ",
              at::IntArrayRef(from.whole_shape()), " into ", at::IntArrayRef(to.whole_shape()));
  TORCH_CHECK(std::ranges::equal(from.axes(), to.axes(), SameGroup),
              "Redistribute needs two shardings over the same groups, in the same order");

  // An axis must be unsharded for a while if an outer axis changes how the same dim is sharded.
  const size_t count = from.axes().size();
  std::vector<bool> in_the_way(count);
  std::vector<Placement> changing;
  for (size_t axis = 0; axis < count; ++axis) {
    const Placement before = from.axes()[axis].placement;
    const Placement after = to.axes()[axis].placement;
    in_the_way[axis] = before.is_split() && std::ranges::count(changing, before) > 0;
    if (in_the_way[axis] || before != after) changing.insert(changing.end(), {before, after});
  }

  at::Tensor result = x;
  std::vector<Sharding::Axis> axes = from.axes();
  const auto change = [&](size_t axis, Placement placement) {
    result = Convert(result, Sharding(from.whole_shape(), axes), axis, placement);
    axes[axis].placement = placement;
  };
  for (size_t axis = count; axis-- > 0;) {
    if (in_the_way[axis]) change(axis, Placement::Replicated());
  }
  for (size_t axis = 0; axis < count; ++axis) change(axis, to.axes()[axis].placement);
  return result;
}

SummedTogether::SummedTogether(std::vector<at::Tensor> weights, Group group)
    : group_(std::move(group)), outer_(std::exchange(summed_together, this)) {
  std::erase_if(weights, [](const at::Tensor& weight) { return !weight.requires_grad(); });
  const Tensors copies = CopyAll(weights, group_);
  for (size_t i = 0; i < weights.size(); ++i) copies_[weights[i].unsafeGetTensorImpl()] = copies[i];
}

SummedTogether::~SummedTogether() { summed_together = outer_; }

at::Tensor AlignWith(const at::Tensor& weight, const Sharding& use) {
  const Placement by_feature = Placement::Split(std::ssize(use.whole_shape()) - 1);
  at::Tensor result = weight;
  std::optional<std::string> summed;  // The group over which `result` sums its gradient already.
  if (const SummedTogether* const shared = summed_together) {
    const Placement along = use.Along(shared->group_);
    const auto copy = shared->copies_.find(weight.unsafeGetTensorImpl());
    if (copy != shared->copies_.end() && along != Placement::Replicated() && along != by_feature) {
      result = copy->second;
      summed = shared->group_.name();
    }
  }
  for (const auto& [group, placement] : use.axes()) {
    TORCH_CHECK(placement != Placement::Partial() || group.size() == 1,
                "A weight cannot be applied to a partial sum over group ", group.name());
    if (placement == by_feature) {
      result = Scatter(result, -1, group);
    } else if (placement != Placement::Replicated() && group.name() != summed) {
      result = Copy(result, group);
    }
  }
  return result;
}

}  // namespace tessera
