// The keys that the hybrid Qwens share with Qwen3.
#pragma once

#include "trainer/families/hugging_face/family.h"

namespace tessera {

// MapLlamaKeys, RoPE, attention's biases and the QK-norm.
void MapQwen3Attention(const ConfigKeys& keys, LlamaOptions& options);

// A layer is dense if it is listed, or is not the last of every "decoder_sparse_step".
void MapQwenDenseLayers(const ConfigKeys& keys, LlamaOptions& options);

}  // namespace tessera
