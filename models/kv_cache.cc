#include "models/kv_cache.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>

namespace tessera {
namespace {

// Writes `more` [batch, sequence, heads, width] after the `length` tokens in `buffer`. A full
// buffer doubles, so that each token is copied only a few times.
void Extend(at::Tensor& buffer, int64_t length, const at::Tensor& more) {
  const int64_t end = length + more.size(1);
  if (!buffer.defined() || buffer.size(2) < end) {
    const at::Tensor larger = at::empty({more.size(0), more.size(2), 2 * end, more.size(3)},
                                        more.options().dtype(at::toOpMathType(more.scalar_type())));
    if (length > 0) larger.narrow(2, 0, length).copy_(buffer.narrow(2, 0, length));
    buffer = larger;
  }
  buffer.slice(2, length, end).copy_(more.transpose(1, 2));
}

}  // namespace

void LayerKvCache::Append(const at::Tensor& keys, const at::Tensor& values) {
  Extend(keys_, length_, keys);
  Extend(values_, length_, values);
  length_ += keys.size(1);
}

at::Tensor LayerKvCache::Attend(const at::Tensor& query, std::optional<double> scale,
                                const at::Tensor& sinks) const {
  TORCH_CHECK(query.size(1) == 1, "After the prompt, a KV cache takes one token at a time");
  const int64_t seen = window_ > 0 ? std::min(window_, length_) : length_;
  const int64_t heads = keys_.size(1);
  // [batch, KV heads, the query heads of each, seen]
  at::Tensor logits = query.to(keys_.dtype())
                          .reshape({query.size(0), heads, -1, query.size(3)})
                          .matmul(keys_.narrow(2, length_ - seen, seen).mT()) *
                      scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  if (sinks.defined()) {
    logits = at::cat(
        {logits,
         sinks.to(logits.dtype()).view({1, heads, -1, 1}).expand({query.size(0), -1, -1, -1})},
        3);
  }
  return logits.softmax(3)
      .narrow(3, 0, seen)
      .matmul(values_.narrow(2, length_ - seen, seen))
      .reshape({query.size(0), 1, query.size(2), -1})
      .to(query.dtype());
}

}  // namespace tessera
