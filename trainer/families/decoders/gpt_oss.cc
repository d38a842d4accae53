// gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases.
#include "absl/strings/str_cat.h"
#include "trainer/families/hugging_face/family.h"

namespace tessera {
namespace {

void MapGptOss(const ConfigKeys& keys, LlamaOptions& options) {
  if (options.moe.expert_dim) options.ffn_dim = options.moe.expert_dim;
  MapLlamaKeys(keys, options);
  MapRope(keys, options);
  MapWindows(keys, options, [](int64_t layer) { return layer % 2 == 0; });
  MapExperts(keys, options, "num_local_experts", "num_experts");
  keys.Map("attention_bias", options.attention_bias);
  keys.Expect("swiglu_limit", 7);
  options.attention_sinks = true;
  options.activation = Activation::kClampedSilu;
  options.mlp_bias = true;
  options.moe.router_bias = true;
}

// Their weights are [experts, in, out], and a gate's output alternates with the value that it
// gates.
Conversion GptOssExperts(const LlamaOptions& options) {
  const int64_t experts = options.moe.experts;
  const int64_t width = options.moe.expert_dim.value();
  const auto weight = [](const std::string& stem, int64_t expert, const char* name) {
    return absl::StrCat(stem, ".", expert, ".", name, ".weight");
  };
  const auto to_ours = [=, dim = options.dim](TensorMap& tensors) {
    for (const std::string& stem : StemsOf(tensors, ".gate_up_proj")) {
      if (!HasShape(tensors, stem + ".gate_up_proj", {experts, dim, 2 * width}) ||
          !HasShape(tensors, stem + ".gate_up_proj_bias", {experts, 2 * width}) ||
          !HasShape(tensors, stem + ".down_proj", {experts, width, dim})) {
        continue;
      }
      const StoredTensor gate_up = Transposed(Take(tensors, stem + ".gate_up_proj"));
      const StoredTensor biases = Take(tensors, stem + ".gate_up_proj_bias");
      const StoredTensor down = Transposed(Take(tensors, stem + ".down_proj"));
      tensors[stem + ".w1_bias"] = Narrowed(biases, 1, {0, 2 * width}, /*step=*/2);
      tensors[stem + ".w3_bias"] = Narrowed(biases, 1, {1, 2 * width}, /*step=*/2);
      for (int64_t i = 0; i < experts; ++i) {
        tensors[weight(stem, i, "w1")] = Narrowed(Selected(gate_up, i), 0, {0, 2 * width}, 2);
        tensors[weight(stem, i, "w3")] = Narrowed(Selected(gate_up, i), 0, {1, 2 * width}, 2);
        tensors[weight(stem, i, "w2")] = Selected(down, i);
      }
    }
  };
  const auto to_theirs = [=](TensorMap& tensors) {
    for (const std::string& stem : StemsOf(tensors, ".w1_bias")) {
      const auto stacked = [&](const char* name) {
        std::vector<StoredTensor> each(experts);
        for (int64_t i = 0; i < experts; ++i) each[i] = Take(tensors, weight(stem, i, name));
        return Stacked(each);
      };
      tensors[stem + ".gate_up_proj"] = Transposed(Interleaved(stacked("w1"), stacked("w3"), 1));
      tensors[stem + ".down_proj"] = Transposed(stacked("w2"));
      tensors[stem + ".gate_up_proj_bias"] =
          Interleaved(Take(tensors, stem + ".w1_bias"), Take(tensors, stem + ".w3_bias"), 1);
    }
  };
  return {to_ours, to_theirs};
}

Conversions GptOssTensors(const LlamaOptions& options) {
  return {GptOssExperts(options),
          Renaming({{"*.mlp.router.*", "*.block_sparse_moe.gate.*"},
                    {"*.mlp.experts.down_proj_bias", "*.block_sparse_moe.experts.w2_bias"},
                    {"*.mlp.experts.*", "*.block_sparse_moe.experts.*"}})};
}

}  // namespace

Family GptOss() {
  return {"gpt_oss",
          "GptOssForCausalLM",
          R"({"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
              "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
              "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128,
              "layer_types": null, "max_position_embeddings": 131072, "rope_theta": 150000,
              "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                  "original_max_position_embeddings": 4096},
              "num_local_experts": 128, "num_experts_per_tok": 4, "output_router_logits": false,
              "router_aux_loss_coef": 0.001})",
          MapGptOss,
          GptOssTensors,
          /*ignores_auto_map=*/false,
          /*interleaves_gates=*/true};
}

}  // namespace tessera
