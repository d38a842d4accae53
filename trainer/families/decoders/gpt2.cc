// GPT-2: learned positions, LayerNorm, biases, and a GELU network with no gate.
#include <string>

#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

void MapGpt2(const ConfigKeys& keys, LlamaOptions& options) {
  keys.Map("vocab_size", options.vocab_size);
  keys.MapAliased("n_embd", "hidden_size", options.dim);
  keys.MapAliased("n_layer", "num_hidden_layers", options.layers);
  keys.MapAliased("n_head", "num_attention_heads", options.heads);
  keys.MapAliased("n_positions", "max_position_embeddings", options.learned_positions);
  if (options.learned_positions < 1) keys.Refuse("n_positions", "must be 1 or more");
  keys.Map("n_inner", options.ffn_dim);
  MapActivation(keys, "activation_function", options.activation);
  keys.Map("layer_norm_epsilon", options.norm_epsilon);
  keys.Map("initializer_range", options.init_std);
  keys.Map("tie_word_embeddings", options.tie_embeddings);
  keys.Map("resid_pdrop", options.dropout);
  keys.Map("embd_pdrop", options.embedding_dropout);
  keys.Map("attn_pdrop", options.attention_dropout);
  bool scales = options.attention_scale != 1;
  keys.Map("scale_attn_weights", scales);
  if (!scales) options.attention_scale = 1;
  keys.Expect("scale_attn_by_inverse_layer_idx", false);
  keys.Expect("add_cross_attention", false);
  options.norm = NormKind::kLayer;
  options.gated_mlp = false;
  options.attention_bias = true;
  options.mlp_bias = true;
}

// Its linear layers store their weights as [in, out].
Conversions Gpt2Tensors(const LlamaOptions& options) {
  const auto split = [dim = options.dim](const std::string& kind) {
    return Splitting(
        ".c_attn." + kind,
        {{".q_proj." + kind, dim}, {".k_proj." + kind, dim}, {".v_proj." + kind, dim}});
  };
  return {Renaming({{"lm_head.weight", "lm_head.weight"}, {"transformer.*", "*"}}),
          Dropping({"*.attn.bias", "*.attn.masked_bias"}),  // Causal masks.
          Transposing({"*.c_*.weight"}),
          split("weight"),
          split("bias"),
          Renaming({{"wte.*", "model.embed_tokens.*"},
                    {"wpe.*", "model.embed_positions.*"},
                    {"ln_f.*", "model.norm.*"},
                    {"h.*.ln_1.*", "model.layers.*.input_layernorm.*"},
                    {"h.*.ln_2.*", "model.layers.*.post_attention_layernorm.*"},
                    {"h.*.attn.c_proj.*", "model.layers.*.self_attn.o_proj.*"},
                    {"h.*.attn.*", "model.layers.*.self_attn.*"},
                    {"h.*.mlp.c_fc.*", "model.layers.*.mlp.up_proj.*"},
                    {"h.*.mlp.c_proj.*", "model.layers.*.mlp.down_proj.*"}})};
}

}  // namespace

Family Gpt2() {
  return {"gpt2", "GPT2LMHeadModel",
          R"({"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
              "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
              "tie_word_embeddings": true, "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
              "scale_attn_weights": true})",
          MapGpt2, Gpt2Tensors};
}

}  // namespace tessera
