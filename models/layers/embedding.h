// An embedding whose rows are split over a group. The vocabulary need not divide.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "autograd/ops/ops.h"
#include "models/layers/projection.h"
#include "models/layers/style.h"
#include "models/sharded_module.h"
#include "parallel/group.h"
#include "parallel/sharding.h"

namespace tessera {

struct EmbeddingOptions {
  double init_std = 0.02;
  Kernels kernels = Kernels::kFast;
  std::optional<int64_t> padding_id;  // Looking this id up gives its row no gradient.
};

// In the column-wise style, it splits the features instead of the rows.
class VocabParallelEmbedding : public ShardedModule, public Styled {
 public:
  VocabParallelEmbedding(int64_t vocab_size, int64_t dim, Group group,
                         EmbeddingOptions options = {});

  absl::Status Restyle(const Style& style, const Group& group) override;
  bool splits_weight() const override { return style_.splits_weight(); }
  void EnableAsync() override { async_ = true; }

  // Replicated ids [...] to [..., dim], replicated or held as `to`. An id outside the vocabulary is
  // an error.
  at::Tensor forward(const at::Tensor& ids) const;
  at::Tensor forward(const at::Tensor& ids, const Sharding& to) const;

  // The tied output layer, from [..., dim] to [..., vocab_size / tp].
  Projection AsProjection() const;

  std::vector<ops::OpUse> Ops() const override { return {{ops::Op::kEmbedding}}; }

 private:
  int64_t vocab_size_;
  int64_t dim_;
  Style style_{Style::kRowWise};
  bool async_ = false;
  Group group_;
  Kernels kernels_;
  std::optional<int64_t> padding_id_;
  at::Tensor weight_;  // This rank's part of [vocab_size, dim].
};

}  // namespace tessera
