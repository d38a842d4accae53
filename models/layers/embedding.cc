#include "models/layers/embedding.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "autograd/redistribute.h"
#include "parallel/status.h"

namespace tessera {

VocabParallelEmbedding::VocabParallelEmbedding(int64_t vocab_size, int64_t dim, Group group,
                                               EmbeddingOptions options)
    : vocab_size_(vocab_size),
      dim_(dim),
      group_(std::move(group)),
      kernels_(options.kernels),
      padding_id_(options.padding_id),
      weight_(AddParameter("weight", Sharding({vocab_size, dim}, group_, Placement::Split(0)),
                           {.deviation = options.init_std})) {}

absl::Status VocabParallelEmbedding::Restyle(const Style& style, const Group&) {
  if (style.split == Style::kSequenceParallel ||
      style.input.value_or(Style::kWhole) != Style::kWhole) {
    return BadInput(
        "an embedding gets its ids WHOLE. It can be ROW_WISE, COLUMN_WISE or REPLICATED.");
  }
  style_ = style;
  const Placement split = Placement::Split(style.split == Style::kRowWise ? 0 : 1);
  Reshard(weight_, Sharding({vocab_size_, dim_}, group_,
                            style.splits_weight() ? split : Placement::Replicated()));
  return absl::OkStatus();
}

at::Tensor VocabParallelEmbedding::forward(const at::Tensor& ids) const {
  std::vector<int64_t> shape = ids.sizes().vec();
  shape.push_back(dim_);
  return forward(ids, Sharding(shape, group_, Placement::Replicated()));
}

at::Tensor VocabParallelEmbedding::forward(const at::Tensor& ids, const Sharding& to) const {
  CheckReady();
  at::_assert_async((ids.ge(0) & ids.lt(vocab_size_)).all(),
                    "A token id is outside the vocabulary");
  const bool by_row = style_.split == Style::kRowWise;
  at::Tensor own =
      ops::Embedding(weight_, by_row ? ids - group_.LocalRange(vocab_size_).begin : ids, kernels_);
  if (padding_id_) own = at::where(ids.eq(*padding_id_).unsqueeze(-1), own.detach(), own);
  const auto in = [&](Style::Layout layout) {
    return to.With(group_, Style::PlacementOf(layout, to, group_));
  };
  const Sharding found = by_row ? to.With(group_, Placement::Partial())
                                : in(style_.splits_weight() ? Style::kByFeature : Style::kWhole);
  const Sharding given = style_.output ? in(*style_.output) : to;
  return Redistribute(Redistribute(own, found, given), given, to);
}

// The table's rows are the matmul's output features, so row-wise and column-wise swap.
Projection VocabParallelEmbedding::AsProjection() const {
  CheckReady();
  Style style;
  if (style_.splits_weight()) {
    style.split = style_.split == Style::kRowWise ? Style::kColumnWise : Style::kRowWise;
  }
  return {.weight = weight_,
          .outputs = vocab_size_,
          .group = group_,
          .style = style,
          .matmul = {kernels_},
          .async = async_};
}

}  // namespace tessera
