#include "models/layers/embedding.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "autograd/redistribute.h"

namespace tessera {

VocabParallelEmbedding::VocabParallelEmbedding(int64_t vocab_size, int64_t dim, Group group,
                                               EmbeddingOptions options)
    : vocab_size_(vocab_size),
      group_(std::move(group)),
      kernels_(options.kernels),
      padding_id_(options.padding_id),
      weight_(AddParameter("weight", Sharding({vocab_size, dim}, group_, Placement::Split(0)),
                           {.deviation = options.init_std})) {}

at::Tensor VocabParallelEmbedding::forward(const at::Tensor& ids) const {
  std::vector<int64_t> shape = ids.sizes().vec();
  shape.push_back(weight_.size(-1));
  return forward(ids, Sharding(shape, group_, Placement::Replicated()));
}

at::Tensor VocabParallelEmbedding::forward(const at::Tensor& ids, const Sharding& to) const {
  CheckReady();
  at::_assert_async((ids.ge(0) & ids.lt(vocab_size_)).all(),
                    "A token id is outside the vocabulary");
  at::Tensor own = ops::Embedding(weight_, ids - group_.LocalRange(vocab_size_).begin, kernels_);
  if (padding_id_) own = at::where(ids.eq(*padding_id_).unsqueeze(-1), own.detach(), own);
  return Redistribute(own, to.With(group_, Placement::Partial()), to);
}

at::Tensor VocabParallelEmbedding::Logits(const at::Tensor& x, const Sharding& from) const {
  CheckReady();
  return ops::Linear(Redistribute(x, from, from.With(group_, Placement::Copied())), weight_,
                     /*bias=*/{}, kernels_);
}

}  // namespace tessera
