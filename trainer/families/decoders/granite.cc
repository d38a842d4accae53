// Granite: a Llama with scales on its embeddings, attention, residual branches and logits.
#include <cmath>

#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

void MapGranite(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  keys.Map("attention_bias", options.attention_bias);
  keys.Map("mlp_bias", options.mlp_bias);
  keys.Map("embedding_multiplier", options.embedding_scale);
  keys.Map("residual_multiplier", options.residual_scale);
  options.attention_scale = options.attention_scale.value_or(1 / std::sqrt(HeadDim(options)));
  keys.Map("attention_multiplier", *options.attention_scale);
  double divisor = 1 / options.logit_scale;
  keys.Map("logits_scaling", divisor);
  options.logit_scale = 1 / divisor;
}

}  // namespace

Family Granite() {
  return {"granite", "GraniteForCausalLM",
          R"({"embedding_multiplier": 1, "residual_multiplier": 1, "attention_multiplier": 1,
              "logits_scaling": 1})",
          MapGranite};
}

}  // namespace tessera
