// An embedding whose vocabulary is sharded over a group, which need not divide it evenly.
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
  std::optional<int64_t> padding_id;  // Lookups of this id give its row no gradient.
};

// In the column-wise style, it shards the features instead of the vocabulary.
class VocabParallelEmbedding : public ShardedModule, public Styled {
 public:
  VocabParallelEmbedding(int64_t vocab_size, int64_t dim, Group group,
                         EmbeddingOptions options = {});

  absl::Status Restyle(const Style& style, const Group& group) override;
  bool splits_weight() const override { return style_.splits_weight(); }
  void EnableAsync() override { async_ = true; }

  // Maps replicated `ids` [...] to [..., dim], replicated or sharded as `to`. An id outside the
  // vocabulary is an error.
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
  at::Tensor weight_;  // This rank's shard of [vocab_size, dim].
};

}  // namespace tessera
