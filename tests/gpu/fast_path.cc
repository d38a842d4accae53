// Whole models in bfloat16 with every fast GPU op in use, against the CPU.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <tuple>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "autograd/ops/gpu.h"
#include "base/process.h"
#include "tests/gpu/models.h"
#include "tests/support/decoders.h"
#include "tests/support/platform.h"
#include "tests/support/soak.h"
#include "tests/support/test_data.h"
#include "trainer/job/shared_routing.h"

namespace tessera {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr const char* kFloat64 = "parallelism { data { param_dtype: FLOAT64 } }";

struct Case {
  std::string name;
  Texts model;
  int ranks = 1;
  std::string layout;
};

void PrintTo(const Case& test, std::ostream* stream) { *stream << test.name; }

Texts With(Texts texts, const std::string& more) {
  texts.push_back(more);
  return texts;
}

std::string Numbers() {
  std::string text;
  for (int number = 1; number < 3000; ++number)
    absl::StrAppend(&text, number, number % 200 == 0 ? "\n" : " ");
  return text;
}

std::vector<Case> Cases() {
  const std::string window = "model { llama { sliding_window: 9 } }";
  const std::string biases =
      "model { llama { attention_bias: true mlp_bias: true tie_embeddings: true dropout: 0.1 } }";
  const std::string fp8 = "fp8 { enabled: true }";
  const std::string recompute = "recompute { every: 1 }";
  const std::string accumulate = "data { micro_batch_size: 1 }";
  const std::string lora = "lora { rank: 8 alpha: 8 }";
  const std::string dpo = "loss { dpo { beta: 0.5 } } data { sequence_length: 64 }";
  std::vector<Case> cases = {
      {"Plain", {}},
      {"BiasesTiedAccumulated", {biases}, 1, accumulate},
      {"Packed", {kPacked}, 1, recompute},
      {"PackedWindow", {kPacked, window}},
      {"Window", {window}},
      {"Experts", {kExperts}, 1, accumulate},
      {"ExpertsPacked", {kExperts, kPacked}, 1, recompute},
      {"Fp8", {fp8}},
      {"Evoformer", {kAlignedEvoformer}, 1, recompute},
      {"Lora", {lora, biases}},
      {"ExpertsLoraPacked", {lora, kExperts, kPacked}, 1, recompute},
      {"ExpertsLoraOnExpert", {lora, kExperts}, 2, Parallel("expert { degree: 2 }")},
      {"PackedDpo", {lora, kPacked, dpo}},
      {"PackedOnFsdp", {kPacked}, 2},
      {"PackedOnContext", {kPacked}, 2, Parallel("context { degree: 2 }")},
      {"BiasesOnTensor", {biases}, 2, Tensor("degree: 2")},
      {"Fp8OnAsyncTensor", {fp8}, 2, Tensor("degree: 2 enable_async: true")},
      {"PackedOnPipeline",
       {kPacked, "model { llama { layers: 2 } }"},
       2,
       Parallel("pipeline { degree: 2 }") + accumulate},
      {"ExpertsOnExpert", {kExperts}, 2, Parallel("expert { degree: 2 }")},
      {"EvoformerOnAxial", {kAlignedEvoformer}, 2, Parallel("axial { degree: 2 }")},
      {"ExpertsOnExpertAndTensor",
       {kExperts},
       4,
       Parallel("tensor { degree: 2 } expert { degree: 2 tensor_degree: 2 }")}};
  for (const auto& [name, fields, has_experts, has_mlp] : kDecoderVariants) {
    const Texts model = {"model { llama { layers: 2 kv_heads: 4 } }",
                         absl::StrCat("model { llama { ", fields, " } }")};
    cases.push_back({absl::StrCat(has_experts ? "ExpertsOf" : "", name), model});
    if (!Soaks() && name != std::string("GptOss") && name != std::string("Olmo3")) continue;
    cases.push_back(
        {absl::StrCat(name, "PackedOnTensor"), With(model, kPacked), 2, Tensor("degree: 2")});
  }
  return cases;
}

using Place = std::tuple<Platform, Case>;

std::vector<Place> Places(const std::vector<Case>& cases) {
  std::vector<Place> places;
  for (const Platform& platform : Platforms()) {
    for (const Case& test : cases) {
      if (platform.runs_fast_path && test.ranks <= platform.max_ranks &&
          test.ranks >= platform.min_ranks_in_sweep) {
        places.emplace_back(platform, test);
      }
    }
  }
  return places;
}

std::string NameOf(const testing::TestParamInfo<Place>& test) {
  return std::get<0>(test.param).name + "_" + std::get<1>(test.param).name;
}

class FastPath : public testing::TestWithParam<Place> {
 protected:
  static const Platform& Where() { return std::get<0>(GetParam()); }
  static const Case& What() { return std::get<1>(GetParam()); }

  static Job OnGpu(World& world, const Texts& model, const std::string& text = "") {
    Job job = TryAlignedJob(world, With(model, What().layout), text).value();
    EXPECT_THAT(KernelsOf(job), Not(HasSubstr("Fallback")));
    if (ops::CapabilityOf(world.device()) == 90) {
      EXPECT_THAT(KernelsOf(job), Not(HasSubstr("ATen")));
    }
    return job;
  }
};

// All three jobs send each token to the same experts, since rounding decides a near tie.
TEST_P(FastPath, EachGradientIsWithinThreeTimesTheErrorOfAtenOnTheCpu) {
  Where().Run(What().ranks, [](World& world) {
    SharedRouting routing;
    const auto on_cpu = [&](const std::string& how) {
      if (world.rank() > 0) return WholeTensors();
      World cpu;
      Job alone = TryAlignedJob(cpu, With(What().model, how)).value();
      routing.Attach(alone.runner());
      return Gradients(alone, 1);
    };
    const WholeTensors exact = on_cpu(kFloat64);
    routing.Share(world.Everyone());
    Job job = OnGpu(world, What().model);
    routing.Attach(job.runner());
    const WholeTensors fast = Gradients(job, 1);
    if (world.rank() > 0) return;
    const auto allowed = RelativeDifferences(on_cpu("kernels: ATEN"), exact);
    for (const auto& [name, error] : RelativeDifferences(fast, exact)) {
      // A scalar's error may be near 0 by chance.
      EXPECT_LE(error, exact.at(name).dim() > 0 ? 3 * allowed.at(name)
                                                : std::max(0.02, 3 * allowed.at(name)))
          << name;
    }
  });
}

TEST_P(FastPath, OneRankNeverWaitsAndItsGraphTakesTheEagerSteps) {
  if (What().ranks > 1 || !Where().forbid_waits)
    GTEST_SKIP() << "It is of one rank, whose waits can be seen.";
  Where().Run(1, [](World& world) {
    const bool groups = ops::CapabilityOf(world.device()) == 90;
    if (What().name.starts_with("Experts") && !groups) return;
    Job eager = OnGpu(world, With(What().model, "cuda_graph: false"));
    Job job = OnGpu(world, What().model);
    const std::vector<double> expected = TakeSteps(eager, 4);
    EXPECT_TRUE(
        Near(at::tensor(TakeSteps(job, 4)), at::tensor(expected), Where().is_fake ? 0 : 2e-3));
    EXPECT_EQ(job.graph().is_replaying(), What().name.find("Packed") == std::string::npos &&
                                              job.runner().model().buffers().empty())
        << job.graph().TakeMessage();
    EXPECT_FALSE(eager.graph().is_replaying());

    Where().forbid_waits(true);
    const absl::Cleanup allow_waits = [] { Where().forbid_waits(false); };
    for (Job* const one : {&eager, &job}) {
      EXPECT_TRUE(one->Backpropagate().ok());
      one->Update();
    }
  });
}

TEST_P(FastPath, DeterministicStepsRepeatBitForBit) {
  if (What().ranks > 1 || (Where().is_fake && What().name != "Plain"))
    GTEST_SKIP() << "One rank of a real GPU shows it.";
  PinGpuArithmetic(/*deterministic=*/true);
  const absl::Cleanup relax = [] { PinGpuArithmetic(/*deterministic=*/false); };
  Where().Run(1, [](World& world) {
    // Long enough that several blocks add to a query's gradient.
    const bool is_long = !Where().is_fake && What().name != "Evoformer";
    const auto gradients = [&] {
      Job job = OnGpu(world, With(What().model, is_long ? "data { sequence_length: 1024 }" : ""),
                      is_long ? Numbers() : "");
      EXPECT_THAT(KernelsOf(job), Not(HasSubstr("cuDNN")));
      return Gradients(job, 4);
    };
    const WholeTensors first = gradients();
    for (const auto& [name, gradient] : gradients())
      EXPECT_TRUE(Equal(gradient, first.at(name))) << name;
  });
}

// In float32 the experts are a loop, for which the host must know their rows.
TEST_P(FastPath, AStepThatCannotBeCapturedGoesOnEagerly) {
  if (What().name != "Experts") GTEST_SKIP() << "It is of experts.";
  Where().Run(1, [](World& world) {
    const Texts model = With(What().model, Parallel("data { param_dtype: FLOAT32 }"));
    Job job = TryAlignedJob(world, model).value();
    World cpu;
    Job exact = TryAlignedJob(cpu, model).value();
    EXPECT_TRUE(Near(at::tensor(TakeSteps(job, 5)), at::tensor(TakeSteps(exact, 5)), 1e-4));
    EXPECT_THAT(job.graph().TakeMessage(),
                HasSubstr("without a CUDA graph: the host needs values"));
  });
}

INSTANTIATE_TEST_SUITE_P(Gpu, FastPath, testing::ValuesIn(Places(Cases())), NameOf);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(FastPath);

class RealData : public FastPath {};

TEST_P(RealData, TrainingFollowsTheCpusLossInFloat32) {
  TESSERA_SKIP_WITHOUT("text/tinyshakespeare.txt");
  std::ifstream file(TestData("text/tinyshakespeare.txt"));
  const std::string text(std::istreambuf_iterator<char>(file), {});
  Texts model = What().model;
  if (What().name == "Evoformer") {
    model.push_back("data { files: '" + TestData("protein/deep_1024x73.a3m") + "' }");
  }
  // The emulator is a thousand times as slow as a GPU.
  const int steps = Where().is_fake && !Soaks() ? 10 : 100;
  if (!Where().is_fake) {
    model.emplace_back(What().name == "Evoformer"
                           ? "data { sequence_length: 40 alignments { sequences: 16 } }"
                           : "model { llama { dim: 64 layers: 2 } } data { sequence_length: 128 "
                             "global_batch_size: 8 }");
  }
  Where().Run(1, [&](World& world) {
    Job job = OnGpu(world, model, text);
    World cpu;
    Job exact =
        TryAlignedJob(cpu, With(model, Parallel("data { param_dtype: FLOAT32 }")), text).value();
    const at::Tensor losses = at::tensor(TakeSteps(job, steps));
    const at::Tensor expected = at::tensor(TakeSteps(exact, steps));
    const at::Tensor apart = (losses - expected).abs() / expected;
    std::cout << "The loss goes from " << losses[0].item<double>() << " to "
              << losses[-1].item<double>() << ", and on the CPU to " << expected[-1].item<double>()
              << ". They are at most " << apart.max().item<double>() << " of it apart.\n";
    EXPECT_LT(apart.max().item<double>(), 0.03);
    EXPECT_LT(apart.mean().item<double>(), 0.005);
    EXPECT_LT(losses.slice(0, -3).mean().item<double>(), losses[0].item<double>() - 0.2);
  });
}

INSTANTIATE_TEST_SUITE_P(Gpu, RealData,
                         testing::ValuesIn(Places({{"Plain", {}},
                                                   {"Packed", {kPacked}},
                                                   {"Experts", {kExperts}},
                                                   {"Evoformer", {kAlignedEvoformer}}})),
                         NameOf);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RealData);

}  // namespace
}  // namespace tessera
