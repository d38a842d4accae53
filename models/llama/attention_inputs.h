// The RoPE tables and the attention mask of a micro-batch. Blocks with the same window and RoPE
// share them.
#pragma once

#include <cstdint>

#include "models/layers/rotary.h"
#include "models/llama/options.h"
#include "models/model.h"

namespace tessera {

struct AttentionInputs {
  RotaryEmbedding::Tables rotary;
  ops::Visibility visibility;
};

// A mask may be as large as one head's logits, so the latest inputs are kept for the next block.
class AttentionInputsCache {
 public:
  // `layer` is resolved, and is from LlamaOptions::ForLayer. Unless `merges_padding`, each padding
  // token is a document of its own.
  AttentionInputsCache(const LlamaOptions& layer, ContextGroups context, bool merges_padding);

  // Whether another layer of the same model needs the same inputs.
  bool Serves(const LlamaOptions& layer) const;

  // `x` is the residual stream, and `kernels` are those that attention will use.
  AttentionInputs For(const MicroBatch& batch, const at::Tensor& x, Kernels kernels);

 private:
  struct Entry {
    // The positions or, if nothing is packed, the rotary table that the inputs were made for.
    at::Tensor key;
    Kernels kernels = Kernels::kFast;
    AttentionInputs inputs;
  };

  ops::Documents DocumentsOf(const MicroBatch& batch) const;

  LlamaOptions layer_;
  ContextGroups context_;
  bool merges_padding_;
  RotaryEmbedding rotary_;
  Entry packed_;
  Entry unpacked_;
  // Kept alive for a CUDA graph, even if other lengths run between its replays.
  AttentionInputs captured_;
};

// The width to which attention pads the layer's queries, keys and values.
int64_t AttentionWidth(const LlamaOptions& layer);

}  // namespace tessera
