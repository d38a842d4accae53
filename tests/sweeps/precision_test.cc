// The check of `verify` against float64 passes what is only rounded, under any layout, and names
// the parameter of each planted fault.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "models/llama/llama.h"
#include "tests/support/mesh_draw.h"
#include "tests/support/ranks.h"
#include "tests/support/soak.h"
#include "tests/support/tampered_model.h"
#include "trainer/config/options.h"
#include "trainer/job/verification.h"

namespace tessera {
namespace {

constexpr const char* kBFloat16 = "parallelism { data { param_dtype: BFLOAT16 } }";
constexpr const char* kFloat32 = "parallelism { data { param_dtype: FLOAT32 } }";
constexpr const char* kFloat64 = "parallelism { data { param_dtype: FLOAT64 } }";
constexpr const char* kFp8 = "fp8 { enabled: true }";
constexpr const char* kUsualLlama = R"pb(
  model {
    llama {
      vocab_size: 256
      dim: 64
      head_dim: 16
      ffn_dim: 96
      attention_bias: false
      mlp_bias: false
      init_std: 0.02
    }
  }
  data { sequence_length: 32 global_batch_size: 16 }
)pb";
constexpr const char* kExperts = "model { llama { moe { experts: 4 top_k: 2 } } }";

absl::Status Check(int ranks, const Texts& texts,
                   const std::function<void(Registry&)>& add = nullptr) {
  absl::Status outcome;
  RunOnRanks(ranks, kUnchecked, [&](World& world) {
    const Registry registry;
    const Verifier verifier{
        world, registry,
        [&](const MergedConfig& config, World& on) { return TryJob(config, on, add); },
        [](const std::string&) {}};
    const absl::Status status = verifier.CheckPrecision(TinyConfig(texts).value());
    if (world.rank() == 0) outcome = status;
  });
  return outcome;
}

class CorrectRun : public testing::TestWithParam<int> {};

// Its sizes are as awkward as can be, and its tensors so small that their errors vary much.
TEST_P(CorrectRun, OfATinyModelOnAnyMeshPasses) {
  Rng rng(GetParam());
  const Draw draw(rng, Subject(rng), /*max_ranks=*/8);
  Texts texts = draw.texts();
  texts.insert(texts.end(),
               {kBFloat16, rng.Any({"", "", Parallel("data { reduce_dtype: BFLOAT16 }")}),
                rng.Any({"", "", kFp8}), absl::StrCat("seed: ", GetParam())});
  EXPECT_EQ(Check(draw.ranks(), texts), absl::OkStatus()) << absl::StrJoin(texts, " ");
}

TEST_P(CorrectRun, OfAUsualModelPasses) {
  const std::vector<std::pair<int, std::string>> layouts = {
      {4, Parallel("pipeline { degree: 2 } expert { degree: 2 }") + kExperts +
              "data { micro_batch_size: 2 }"},
      {4, Parallel("context { degree: 2 } tensor { degree: 2 }")},
      {8, Parallel("pipeline { degree: 2 } context { degree: 2 } expert { degree: 4 }") + kExperts},
      {2, Parallel("expert { degree: 2 }") + kExperts + "recompute { every: 1 }"},
      {4, Parallel("pipeline { degree: 2 schedule: INTERLEAVED_1F1B }") +
              "data { micro_batch_size: 1 }"},
      {4, Parallel("data { reduce_dtype: BFLOAT16 }")},
      {1, ""}};
  const auto& [ranks, layout] = layouts[GetParam() % layouts.size()];
  Rng rng(GetParam());
  const Texts texts = {
      kUsualLlama,
      kBFloat16,
      layout,
      GetParam() % 2 == 0 ? "" : kFp8,
      rng.Any({"", "model { llama { dim: 128 layers: 4 head_dim: 32 ffn_dim: 256 } }"}),
      rng.Any({"", "", "optimizer { learning_rate: 0.01 }",
               "model { llama { init_std: 0.2 } } optimizer { learning_rate: 0.01 }"}),
      absl::StrCat("seed: ", GetParam())};
  EXPECT_EQ(Check(ranks, texts), absl::OkStatus()) << absl::StrJoin(texts, " ");
}

// The bounds were fitted to the seeds below 200.
INSTANTIATE_TEST_SUITE_P(Seeds, CorrectRun, testing::Range(200, Soaks() ? 300 : 203));

TEST(OneRankReference, DropsTheDegreeInsideARing) {
  EXPECT_EQ(Check(4, {kUsualLlama, kFloat32,
                      Parallel("context { degree: 4 method: RING all_to_all_degree: 2 }")}),
            absl::OkStatus());
}

// The median over the parameters, of how far the gradients of step 4 are from `exact`.
double Stray(Job& job, const WholeTensors& exact) {
  std::vector<double> differences;
  for (const auto& [name, value] : RelativeDifferences(Gradients(job, 4), exact)) {
    differences.push_back(value);
  }
  std::ranges::sort(differences);
  return differences[differences.size() / 2];
}

// With large weights and a high rate, training itself amplifies any difference.
TEST(FreeRun, StraysFromFloat64AsFarAsFloat64DoesAfterOneRoundingOfItsWeights) {
  TESSERA_SKIP_UNLESS_SOAKING();
  constexpr int kSeeds = 8;
  for (const std::string kind : {"", kExperts, kFp8}) {
    double log_low = 0;
    double log_rounded = 0;
    for (int seed = 0; seed < kSeeds; ++seed) {
      World world;
      const auto job = [&](const std::string& dtype) {
        return TryJob(world, {kUsualLlama, kind, absl::StrCat("seed: ", seed), dtype,
                              "model { llama { init_std: 0.2 layers: 4 } }",
                              "optimizer { learning_rate: 0.01 }"})
            .value();
      };
      Job wide = job(kFloat64);
      const WholeTensors exact = Gradients(wide, 4);
      Job low = job(kBFloat16);
      Job rounded = job(kFloat64);
      for (const Shard& shard : rounded.engine().State()) {
        shard.values.detach().copy_(shard.values.detach().to(at::kBFloat16));
      }
      log_low += std::log(Stray(low, exact)) / kSeeds;
      log_rounded += std::log(Stray(rounded, exact)) / kSeeds;
    }
    std::cout << "bfloat16 " << kind << " strays " << std::exp(log_low) << ", and float64 "
              << std::exp(log_rounded) << "\n";
    EXPECT_LT(log_low - log_rounded, std::log(2));
  }
}

// The parameters that the check names in a Llama whose stages run as `plant` has it.
std::vector<std::string> Named(const Texts& texts,
                               const std::function<TamperedModel::Run(const Model&)>& plant) {
  const auto make = [&](const config::Llama& llama, const ModelLayout& layout) {
    const std::shared_ptr<Model> model =
        MakeLlama(OptionsFrom<LlamaOptions>(llama), layout).value();
    return std::make_shared<TamperedModel>(model, plant(*model));
  };
  const absl::Status status =
      Check(2, texts, [&](Registry& registry) { registry.AddModel<config::Llama>(make); });
  std::vector<std::string> named;
  for (const std::string_view line : absl::StrSplit(status.message(), '\n')) {
    if (line.starts_with("  ")) named.emplace_back(line.substr(2, line.find(':') - 2));
  }
  return named;
}

// Only outside float64, that parameter loses the gradient of one sample in 16.
std::vector<std::string> NamedWithALostShareIn(const std::string& parameter, Texts texts) {
  texts.emplace_back("data { micro_batch_size: 1 }");
  return Named(texts, [&](const Model& model) {
    return [victim = model.named_parameters()[parameter]](const Stage& stage, const auto& inputs,
                                                          const MicroBatch& batch) {
      victim.set_requires_grad(victim.scalar_type() == at::kDouble || batch.first_sample != 5);
      Stage::Output output = stage.run(inputs, batch);
      victim.set_requires_grad(true);
      return output;
    };
  });
}

TEST(PlantedFault, ALostShareOf16IsNamed) {
  for (const Texts& format :
       std::vector<Texts>{{kBFloat16, kExperts}, {kBFloat16, kFp8}, {kBFloat16}, {kFloat32}}) {
    Texts texts = {kUsualLlama};
    texts.insert(texts.end(), format.begin(), format.end());
    std::vector<std::string> victims = {"model.layers.0.self_attn.o_proj.weight"};
    if (Soaks()) {
      World alone;
      victims = TryJob(alone, texts).value().runner().model().named_parameters().keys();
    }
    for (const std::string& victim : victims) {
      EXPECT_THAT(NamedWithALostShareIn(victim, texts), testing::ElementsAre(victim))
          << absl::StrJoin(format, " ");
    }
  }
}

// Only outside float64, the backward of one stage passes on a gradient that is a little wrong.
TEST(PlantedFault, AWrongBackwardIsNamedInTheParametersBeforeIt) {
  const std::vector<std::function<at::Tensor(const at::Tensor&)>> faults = {
      [](const at::Tensor& gradient) { return gradient * 1.04; },
      [](const at::Tensor& gradient) {
        return gradient.index_fill(1, at::tensor({0, 1}, at::kLong), 0);
      },
      [](const at::Tensor& gradient) { return gradient.roll(1, /*dims=*/1); }};
  for (const auto& fault : faults) {
    const auto plant = [&](const Model&) {
      return [&](const Stage& stage, const auto& inputs, const MicroBatch& batch) {
        Stage::Output output = stage.run(inputs, batch);
        if (stage.name == "model.embed_tokens" &&
            output.activations[0].scalar_type() != at::kDouble) {
          output.activations[0].register_hook(fault);
        }
        return output;
      };
    };
    EXPECT_THAT(Named({kUsualLlama, kBFloat16, kExperts}, plant),
                testing::ElementsAre("model.embed_tokens.weight"));
  }
}

TEST(PlantedFault, OneThatDoesNotComeAgainIsStillNamed) {
  std::atomic<int> faults_left = 2 * 3;  // For each rank's steps in the first run.
  const auto plant = [&](const Model&) {
    return [&](const Stage& stage, const auto& inputs, const MicroBatch& batch) {
      Stage::Output output = stage.run(inputs, batch);
      if (stage.name == "model.embed_tokens" &&
          output.activations[0].scalar_type() != at::kDouble && faults_left-- > 0) {
        output.activations[0].register_hook(
            [](const at::Tensor& gradient) { return gradient * 2; });
      }
      return output;
    };
  };
  EXPECT_THAT(Named({kUsualLlama, kFloat32}, plant),
              testing::ElementsAre("model.embed_tokens.weight"));
  EXPECT_EQ(faults_left, -2 * 3);
}

}  // namespace
}  // namespace tessera
