#include "models/llama/llama.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

using testing::HasSubstr;

LlamaOptions OptionsOf(const nlohmann::json& config) {
  return {.vocab_size = config["vocab_size"],
          .dim = config["hidden_size"],
          .layers = config["num_hidden_layers"],
          .heads = config["num_attention_heads"],
          .kv_heads = config["num_key_value_heads"].get<int64_t>(),
          .head_dim = config["head_dim"].get<int64_t>(),
          .ffn_dim = config["intermediate_size"].get<int64_t>(),
          .norm_epsilon = config["rms_norm_eps"],
          .rope_theta = config["rope_theta"],
          .tie_embeddings = config["tie_word_embeddings"],
          .attention_bias = config["attention_bias"],
          .mlp_bias = config["mlp_bias"]};
}

at::Tensor MeanLoss(Model& model, const MicroBatch& batch) {
  Stage::Output output;
  for (const Stage& stage : model.Stages()) output = stage.run(output.activations, batch);
  return output.loss_sums.at("cross_entropy") / model.LossTerms()[0].count(batch.tensors);
}

void ExpectReference(const nlohmann::json& reference, const ModelLayout& layout,
                     at::ScalarType dtype) {
  const auto model = MakeLlama(OptionsOf(reference["config"]), layout).value();
  const std::vector<Parameter> parameters = ListParameters(*model);
  for (const auto& [name, tensor, sharding, init, needs_float32] : parameters) {
    const at::Tensor index =
        at::arange(c10::multiply_integers(sharding.whole_shape()), at::kDouble);
    const at::Tensor whole =
        (index * index + std::accumulate(name.begin(), name.end(), 0)).sin() / 2;
    tensor.set_data(sharding.LocalPart(whole.view(sharding.whole_shape())).to(dtype).contiguous());
  }
  MicroBatch batch;
  for (const char* name : {"tokens", "targets"}) {
    batch.tensors[name] = at::tensor(reference[name].get<std::vector<int64_t>>()).view({2, -1});
  }
  const at::Tensor loss = MeanLoss(*model, batch);
  loss.backward();

  // transformers takes its norms and angles in float32, even for a float64 model.
  EXPECT_NEAR(loss.item<double>(), reference["loss"].get<double>(), 1e-6);
  ASSERT_EQ(parameters.size(), reference["gradients"].size());
  for (const auto& [name, tensor, sharding, init, needs_float32] : parameters) {
    EXPECT_TRUE(Near(sharding.Whole(tensor.grad()).flatten(),
                     Values(reference["gradients"].at(name)), 1e-6))
        << name;
  }
}

TEST(LlamaTest, HasTheLossAndGradientsOfTransformers) {
  const nlohmann::json references =
      nlohmann::json::parse(std::ifstream("models/llama/reference.json"));
  ASSERT_EQ(references.size(), 2);
  for (const nlohmann::json& reference : references) {
    for (const at::ScalarType dtype : {at::kDouble, at::kFloat}) {
      ExpectReference(reference, {}, dtype);
      RunOnRanks(2, [&](World& world) { ExpectReference(reference, {world.Everyone()}, dtype); });
    }
  }
}

TEST(LlamaTest, DropoutFollowsTheStepAndSampleAndIsOffInEval) {
  const auto model =
      MakeLlama({.vocab_size = 9, .dim = 8, .layers = 1, .dropout = 0.5, .init_std = 0.5}).value();
  InitializeParameters(*model, 1, at::kDouble);
  const at::Tensor text = at::arange(8).view({1, 8});
  const auto loss = [&](int64_t sample, uint64_t step) {
    return MeanLoss(*model, {{{"tokens", text}, {"targets", text}}, sample, 1, step})
        .item<double>();
  };
  EXPECT_EQ(loss(0, 1), loss(0, 1));
  EXPECT_NE(loss(0, 1), loss(1, 1));
  EXPECT_NE(loss(0, 1), loss(0, 2));
  model->eval();
  EXPECT_EQ(loss(0, 1), loss(1, 2));
}

TEST(LlamaTest, PackedExamplesHaveTheLossAndGradientsOfEachAlone) {
  RunOnRanks(2, [](World& world) {
    const auto model = MakeLlama({.vocab_size = 9,
                                  .dim = 8,
                                  .layers = 2,
                                  .heads = 2,
                                  .init_std = 0.5,
                                  .sliding_window = 4},
                                 {world.Everyone()})
                           .value();
    InitializeParameters(*model, 1, at::kDouble);
    const at::Tensor text = at::arange(16).square().view({2, 8}) % 9;
    const at::Tensor targets = (text + 4) % 9;
    const at::Tensor positions =
        at::tensor({0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6, 0}, at::kLong).view({2, 8});
    const at::Tensor packed =
        MeanLoss(*model, {{{"tokens", text}, {"targets", targets}, {"positions", positions}}});
    at::Tensor alone = at::zeros_like(packed);
    for (const Range example : {Range{0, 3}, {3, 8}, {8, 15}, {15, 16}}) {
      const auto cut = [&](const at::Tensor& x) {
        return x.view({1, -1}).slice(1, example.begin, example.end);
      };
      alone = alone + MeanLoss(*model, {{{"tokens", cut(text)}, {"targets", cut(targets)}}}) *
                          example.size() / 16;
    }
    EXPECT_TRUE(Near(packed, alone));
    const auto gradients = torch::autograd::grad({packed}, model->parameters());
    const auto wanted = torch::autograd::grad({alone}, model->parameters());
    for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(Near(gradients[i], wanted[i]));
  });
}

TEST(LlamaTest, LinearAttentionStartsAfreshAtEachDocument) {
  const auto model = MakeLlama({.vocab_size = 9,
                                .dim = 8,
                                .layers = 2,
                                .heads = 2,
                                .init_std = 0.5,
                                .mixer = Mixer::kGatedDeltaNet})
                         .value();
  InitializeParameters(*model, 1, at::kDouble);
  const at::Tensor text = at::arange(201).square().view({1, -1}) % 13 % 9;
  const at::Tensor targets = (text + 4) % 9;
  const at::Tensor positions = at::empty_like(text);
  at::Tensor alone = at::zeros({}, at::kDouble);
  for (const Range document : {Range{0, 70}, {70, 71}, {71, 73}, {73, 128}, {128, 201}}) {
    const auto cut = [&](const at::Tensor& x) { return x.slice(1, document.begin, document.end); };
    cut(positions).copy_(at::arange(document.size()));
    alone = alone + MeanLoss(*model, {{{"tokens", cut(text)}, {"targets", cut(targets)}}}) *
                        document.size() / 201;
  }
  const at::Tensor packed =
      MeanLoss(*model, {{{"tokens", text}, {"targets", targets}, {"positions", positions}}});
  EXPECT_TRUE(Near(packed, alone));
  const auto gradients = torch::autograd::grad({packed}, model->parameters());
  const auto wanted = torch::autograd::grad({alone}, model->parameters());
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_TRUE(Near(gradients[i], wanted[i]));
}

TEST(LlamaTest, LayersAndRowsStartDifferent) {
  const auto model = MakeLlama({.dim = 64, .layers = 2}).value();
  InitializeParameters(*model, 7);
  const auto weights = model->named_parameters();
  const at::Tensor& first = weights["model.layers.0.self_attn.q_proj.weight"];
  EXPECT_FALSE(Equal(first, weights["model.layers.1.self_attn.q_proj.weight"]));
  EXPECT_FALSE(Equal(first.slice(0, 0, 32), first.slice(0, 32)));
  EXPECT_NEAR(first.std().item<double>(), 0.02, 0.001);
  EXPECT_TRUE(Equal(weights["model.norm.weight"], at::ones({64})));
}

TEST(LlamaOptionsTest, AHybridsMistakesAreNamed) {
  const auto error = [](const LlamaOptions& options, int degree = 1) {
    return std::string(options.Resolve(degree).status().message());
  };
  const auto linear = [](const DeltaNetOptions& sizes) {
    return LlamaOptions{.mixer = Mixer::kGatedDeltaNet, .delta_net = sizes};
  };
  EXPECT_THAT(error({.delta_net = {.key_heads = 2}}), HasSubstr("no layer uses it"));
  EXPECT_THAT(error(linear({.key_heads = 2, .value_heads = 3})), HasSubstr("must be a multiple"));
  EXPECT_THAT(error(linear({.key_heads = 6}), 4), HasSubstr("Use a degree of 1, 2, 3 or 6"));
  EXPECT_THAT(error(linear({.conv_size = 0})), HasSubstr("delta_net.conv_size is 0"));
  EXPECT_THAT(error({.moe = {.experts = 2, .shared_expert_gate = true}}),
              HasSubstr("moe.shared_experts is 0"));
  EXPECT_EQ(error(linear({.key_heads = 6}), 3), "");  // Attention's 4 heads do not matter.
}

TEST(LlamaOptionsTest, SizesAreNeverRoundedSilently) {
  const auto error = [](const LlamaOptions& options, int degree = 1) {
    return std::string(options.Resolve(degree).status().message());
  };
  EXPECT_THAT(error({.dim = 10, .heads = 4}),
              HasSubstr("Use 1, 2, 5 or 10 heads, or set llama.head_dim"));
  EXPECT_THAT(error({.dim = 12, .heads = 4}), HasSubstr("RoPE needs an even number"));
  EXPECT_THAT(error({.heads = 4, .kv_heads = 3}), HasSubstr("Use 1, 2 or 4 KV heads"));
  EXPECT_THAT(error({.dim = 12, .heads = 6}, 4), HasSubstr("Use a degree of 1, 2, 3 or 6"));
  EXPECT_THAT(error({.layers = 0}), HasSubstr("llama.layers is 0"));
  EXPECT_THAT(error({.dropout = 1}), HasSubstr("llama.dropout is 1"));
  EXPECT_EQ(error({.dim = 10, .heads = 4, .head_dim = 2}), "");
  EXPECT_EQ(LlamaOptions().Resolve(1)->ffn_dim, 352);
}

}  // namespace
}  // namespace tessera
