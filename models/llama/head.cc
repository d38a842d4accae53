#include "models/llama/head.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "autograd/collectives.h"
#include "autograd/redistribute.h"
#include "models/layers/loss.h"

namespace tessera {

LlamaHead::LlamaHead(Projection output, const ModelLayout& layout, const ResidualLayout& stream,
                     at::Tensor features, Sharding held)
    : output_(std::move(output)),
      layout_(layout),
      stream_(stream),
      features_(std::move(features)),
      held_(std::move(held)),
      regrouping_(stream.To(layout.lm_head)),
      inside_(regrouping_.Inside(held_)),
      by_vocabulary_(output_.Gives(inside_).is_split()),
      classes_(by_vocabulary_ ? output_.group : Group()) {}

std::map<std::string, at::Tensor> LlamaHead::LossSums(bool counts_hits,
                                                      double z_loss_weight) const {
  const at::Tensor targets = Targets();
  const LossExtras extras{counts_hits, z_loss_weight};
  const std::optional<int64_t> chunk = Chunk(targets.numel());
  const SummedLoss loss =
      chunk ? ChunkedCrossEntropy(WholeFeatures(), output_.weight, targets, output_.outputs,
                                  classes_, *chunk, Kernels::kFast, extras)
            : SummedCrossEntropy(Logits(), targets, output_.outputs, classes_, layout_.kernels,
                                 extras);
  const auto total = [&](const at::Tensor& own) { return Reduce(own, layout_.context); };
  // The value counts this rank's own samples, and the gradient those of the head's whole group.
  std::map<std::string, at::Tensor> sums = {
      {kCrossEntropy, total(regrouping_.Sum(loss.each) + (loss.sum - loss.sum.detach()))}};
  if (counts_hits) sums[kAccuracy] = total(regrouping_.Sum(loss.hits.to(at::kDouble)));
  if (z_loss_weight > 0) sums[kZLoss] = total(regrouping_.Sum(loss.z_losses));
  return sums;
}

at::Tensor LlamaHead::TokenLosses() const {
  const at::Tensor targets = Targets();
  const std::optional<int64_t> chunk = Chunk(targets.numel());
  const at::Tensor each = chunk ? ChunkedTokenLosses(WholeFeatures(), output_.weight, targets,
                                                     output_.outputs, classes_, *chunk)
                                : VocabParallelCrossEntropy(Logits(), targets, output_.outputs,
                                                            classes_, layout_.kernels);
  return Gather(regrouping_.Unshare(each), 1, stream_.batch().tensors.at("tokens").size(1),
                layout_.context);
}

at::Tensor LlamaHead::NextLogits() const {
  const int64_t length = stream_.batch().tensors.at("tokens").size(1);
  const at::Tensor last =
      Gather(held_.Whole(features_), 1, length, layout_.context).narrow(1, length - 1, 1);
  const Sharding whole(last.sizes().vec(), output_.group, Placement::Replicated());
  return Project({output_}, last, whole, Placement::Replicated())[0].squeeze(1);
}

at::Tensor LlamaHead::Targets() const {
  return regrouping_.Share(stream_.Part("targets"), kIgnoredTarget);
}

// The tokens whose logits exist at a time, or nullopt if the logits are computed whole.
std::optional<int64_t> LlamaHead::Chunk(int64_t tokens) const {
  if (layout_.kernels != Kernels::kFast || output_.adapter.defined() ||
      output_.style != Style{by_vocabulary_ ? Style::kColumnWise : Style::kReplicated}) {
    return std::nullopt;
  }
  std::optional<int64_t> chunk =
      LossChunk(tokens, held_.whole_shape().back(), CeilDiv(output_.outputs, classes_.size()),
                features_.device());
  // Chunking costs the memory of the weight's gradient, which a frozen weight does not have.
  if (!chunk && !output_.weight.requires_grad()) chunk = std::max<int64_t>(tokens, 1);
  // With a single chunk, chunking gains less than overlapping the all-gather does.
  return output_.async && classes_.size() > 1 && chunk == tokens ? std::nullopt : chunk;
}

at::Tensor LlamaHead::WholeFeatures() const {
  const Sharding from = inside_.Spanning(output_.group);
  return Redistribute(
      regrouping_.Enter(features_, held_), from,
      from.With(output_.group, by_vocabulary_ ? Placement::Copied() : Placement::Replicated()));
}

at::Tensor LlamaHead::Logits() const {
  return Project({output_}, regrouping_.Enter(features_, held_), inside_,
                 by_vocabulary_ ? Placement::Split(-1) : Placement::Replicated())[0];
}

}  // namespace tessera
