#include "models/llama/attention_inputs.h"

#include <algorithm>
#include <utility>

#include "models/layers/loss.h"

namespace tessera {

AttentionInputsCache::AttentionInputsCache(const LlamaOptions& layer, ContextGroups context,
                                           bool merges_padding)
    : layer_(layer),
      context_(std::move(context)),
      merges_padding_(merges_padding),
      rotary_(layer.rope_dim.value(), layer.rope_theta, layer.rope_scaling) {}

bool AttentionInputsCache::Serves(const LlamaOptions& layer) const {
  return layer.sliding_window == layer_.sliding_window && layer.rope_dim == layer_.rope_dim &&
         layer.rope_theta == layer_.rope_theta && layer.rope_scaling == layer_.rope_scaling;
}

AttentionInputs AttentionInputsCache::For(const MicroBatch& batch, const at::Tensor& x,
                                          Kernels kernels) {
  const int64_t length = batch.tensors.at("tokens").size(1);
  if (KvCache* const cache = batch.cache) {
    if (cache->length > 0) return {rotary_.ForLast(cache->length + 1, x.options())};
    cache->max_length = std::min(cache->max_length, rotary_.SameUpTo(length));
  }
  const int64_t window = layer_.sliding_window > 0 ? layer_.sliding_window : length;
  const RotaryEmbedding::Tables& rotary = rotary_.For(length, x.options());
  const bool packed = batch.tensors.contains("positions");
  const at::Tensor& key = packed ? batch.tensors.at("positions") : rotary.cos;
  Entry& latest = packed ? packed_ : unpacked_;
  if (!latest.key.is_same(key) || latest.kernels != kernels) {
    const ops::Documents documents = packed ? DocumentsOf(batch) : ops::Documents();
    const int64_t width = AttentionWidth(layer_);
    const Range own = context_.RingParts(length)[context_.ring.rank()];
    latest = {key,
              kernels,
              {packed ? rotary_.ForPacked(key, x.options()) : rotary,
               context_.ring.size() > 1
                   ? RingVisibility(documents, own, window, x, width, kernels)
                   : ops::Visibility::Of(documents, length, window, x, width, kernels)}};
  }
  if (batch.step_on_device.defined()) captured_ = latest.inputs;
  return latest.inputs;
}

ops::Documents AttentionInputsCache::DocumentsOf(const MicroBatch& batch) const {
  const auto on_host = [&](const char* name) {
    return (batch.on_host.empty() ? batch.tensors : batch.on_host).at(name).cpu();
  };
  const at::Tensor positions = on_host("positions");
  if (!merges_padding_) return {positions};
  return {positions,
          positions.eq(0) & on_host("tokens").eq(0) & on_host("targets").eq(kIgnoredTarget)};
}

int64_t AttentionWidth(const LlamaOptions& layer) {
  return std::max(layer.head_dim.value(), layer.latent_attention.value_dim);
}

}  // namespace tessera
