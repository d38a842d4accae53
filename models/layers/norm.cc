#include "models/layers/norm.h"

#include "autograd/redistribute.h"
#include "parallel/status.h"

namespace tessera {

Norm::Norm(int64_t dim, bool centers, double epsilon, Kernels kernels, bool is_zero_centered)
    : dim_(dim),
      epsilon_(epsilon),
      kernels_(kernels),
      is_zero_centered_(is_zero_centered),
      weight_(AddParameter("weight", Sharding({dim}), {.mean = is_zero_centered ? 0.0 : 1.0})) {
  if (centers) bias_ = AddParameter("bias", Sharding({dim}), {});
}

absl::Status Norm::Restyle(const Style& style, const Group& group) {
  if (style.splits_weight() || style.input == Style::kByFeature) {
    return BadInput(
        "a norm needs all features of its input. It can be SEQUENCE_PARALLEL or REPLICATED, and "
        "take its input WHOLE or BY_SEQUENCE.");
  }
  style_ = style;
  group_ = group;
  return absl::OkStatus();
}

Sharding Norm::In(Style::Layout layout, const Sharding& from) const {
  return from.Spanning(group_).With(group_, Style::PlacementOf(layout, from, group_));
}

Style::Layout Norm::OwnLayout() const {
  return style_.value().split == Style::kSequenceParallel ? Style::kBySequence : Style::kWhole;
}

Sharding Norm::Gives(const Sharding& from) const {
  return style_ ? In(style_->output.value_or(OwnLayout()), from) : from;
}

at::Tensor Norm::forward(const at::Tensor& x) const {
  return forward(x, Sharding(x.sizes().vec()));
}

at::Tensor Norm::forward(const at::Tensor& x, const Sharding& from) const {
  return forward(x, from, from);
}

at::Tensor Norm::forward(const at::Tensor& x, const Sharding& from, const Sharding& to) const {
  CheckReady();
  for (const auto& [group, placement] : from.axes()) {
    TORCH_CHECK(placement != Placement::Split(x.dim() - 1) || group.size() == 1,
                "A norm needs its last dim whole, but group ", group.name(), " splits it");
  }
  if (!style_) return Redistribute(Normalize(x, from), from, to);
  const Sharding own = In(OwnLayout(), from);
  const Sharding taken = In(style_->input.value_or(OwnLayout()), from);
  const Sharding given = Gives(from);
  const at::Tensor input = Redistribute(Redistribute(x, from.Spanning(group_), taken), taken, own);
  return Redistribute(Redistribute(Normalize(input, own), own, given), given, to.Spanning(group_));
}

std::pair<at::Tensor, at::Tensor> Norm::OfSum(const at::Tensor& x, const at::Tensor& branch,
                                              const Sharding& from,
                                              const std::optional<Sharding>& to) const {
  if (style_ || from.Splits(-1)) {
    const at::Tensor sum = branch.defined() ? x + branch : x;
    return {sum, forward(sum, from, to ? *to : Gives(from))};
  }
  CheckReady();
  const auto [weight, bias] = ParametersFor(from);
  const auto [sum, normed] = ops::AddNorm(x, branch, weight, bias, epsilon_, kernels_);
  return {sum, to ? Redistribute(normed, from, *to) : normed};
}

std::pair<at::Tensor, at::Tensor> Norm::ParametersFor(const Sharding& sharding) const {
  const at::Tensor weight = AlignWith(weight_, sharding);
  return {is_zero_centered_ ? weight + 1 : weight,
          bias_.defined() ? AlignWith(bias_, sharding) : bias_};
}

at::Tensor Norm::Normalize(const at::Tensor& x, const Sharding& sharding) const {
  const auto [weight, bias] = ParametersFor(sharding);
  return ops::Norm(x, weight, bias, epsilon_, kernels_);
}

}  // namespace tessera
