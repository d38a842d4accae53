#include "models/layers/loss.h"

#include <ATen/ATen.h>

#include "autograd/collectives.h"

namespace tessera {

at::Tensor VocabParallelCrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                     int64_t vocab_size, const Group& group, Kernels kernels) {
  const Range own = group.LocalRange(vocab_size);
  TORCH_CHECK(
      logits.size(-1) == own.size() && logits.sizes().slice(0, logits.dim() - 1) == targets.sizes(),
      "Logits of shape ", logits.sizes(), " do not go with targets of shape ", targets.sizes(),
      " and ", own.size(), " of ", vocab_size, " classes");
  const at::Tensor flat = targets.reshape(-1);
  const at::Tensor ignored = flat.eq(kIgnoredTarget);
  at::_assert_async((ignored | (flat.ge(0) & flat.lt(vocab_size))).all(),
                    "A target is outside the vocabulary");

  const at::Tensor local =
      ops::SoftmaxStatistics(logits.reshape({flat.numel(), own.size()}), flat - own.begin, kernels);
  const at::Tensor all = Gather(local.unsqueeze(0), 0, group.size(), group);  // [tp, tokens, 2]
  const at::Tensor losses = all.select(2, 0).logsumexp(0) - all.select(2, 1).sum(0);
  return losses.masked_fill(ignored, 0).view(targets.sizes());
}

}  // namespace tessera
