// Phi-3 and Phi-4: fused tensors, partial RoPE and LongRoPE.
#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

void MapPhi3(const ConfigKeys& keys, LlamaOptions& options) {
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  keys.MapNullAsZero("sliding_window", options.sliding_window);
  keys.Map("resid_pdrop", options.dropout);
  const RopeScaling::Kind kind = options.rope_scaling.kind;
  // transformers drops its KV cache at this length, even without LongRoPE.
  if (kind == RopeScaling::Kind::kNone) {
    keys.Set("original_max_position_embeddings", keys["max_position_embeddings"]);
  }
  keys.Need(kind == RopeScaling::Kind::kNone || (kind == RopeScaling::Kind::kLongRope &&
                                                 HeadDim(options) == options.dim / options.heads),
            "model.llama.rope_scaling is not LONG_ROPE on heads of dim / heads");
}

Conversions Phi3Tensors(const LlamaOptions& options) {
  const int64_t queries = options.heads * HeadDim(options);
  const int64_t keys = options.kv_heads.value() * HeadDim(options);
  const int64_t hidden = options.ffn_dim.value();
  return {
      Splitting(".qkv_proj.weight",
                {{".q_proj.weight", queries}, {".k_proj.weight", keys}, {".v_proj.weight", keys}}),
      Splitting(".gate_up_proj.weight",
                {{".gate_proj.weight", hidden}, {".up_proj.weight", hidden}})};
}

}  // namespace

Family Phi3() {
  return {"phi3",
          "Phi3ForCausalLM",
          R"({"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
              "rms_norm_eps": 1e-5, "pad_token_id": 32000, "max_position_embeddings": 4096,
              "original_max_position_embeddings": 4096, "partial_rotary_factor": 1,
              "resid_pdrop": 0})",
          MapPhi3,
          Phi3Tensors,
          /*ignores_auto_map=*/true};
}

}  // namespace tessera
