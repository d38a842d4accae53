// The keys and values of the tokens so far, or the states of linear attention, so that generating
// one more runs the model on that token alone.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>

namespace tessera {

// One attention layer's part of the cache, for this rank's heads. All tensors are
// [batch, sequence, heads, width], as for ops::CausalAttention, and none has a gradient.
class LayerKvCache {
 public:
  // A token attends to the last `window` tokens, itself included. 0 means no limit.
  explicit LayerKvCache(int64_t window) : window_(window) {}

  bool empty() const { return length_ == 0; }
  void Append(const at::Tensor& keys, const at::Tensor& values);

  // Attention for the query of the token that was appended last. `sinks` may be undefined.
  at::Tensor Attend(const at::Tensor& query, std::optional<double> scale,
                    const at::Tensor& sinks) const;

 private:
  int64_t window_;
  int64_t length_ = 0;
  // [batch, heads, capacity, width], in at least float32.
  at::Tensor keys_;
  at::Tensor values_;
};

// What a layer of linear attention keeps of the tokens so far, for this rank's heads. Both are
// undefined before the first token.
struct RecurrentState {
  at::Tensor edge;   // [batch, tokens, channels]: the convolution's last inputs.
  at::Tensor state;  // [batch, heads, key_dim, value_dim]
};

struct KvCache {
  int64_t length = 0;  // The tokens before those that are running. The caller advances it.
  // A model lowers this if what it has cached holds only for sequences up to that length, as under
  // LongRoPE. The caller must then start over with an empty cache.
  int64_t max_length = std::numeric_limits<int64_t>::max();
  std::map<std::string, LayerKvCache> layers;  // By name.
  std::map<std::string, RecurrentState> states;
};

}  // namespace tessera
