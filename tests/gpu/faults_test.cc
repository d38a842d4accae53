// What a job does on a GPU that is old or at fault, and what it launches on one that is not.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <thread>

#include "tests/gpu/models.h"
#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/ranks.h"
#include "trainer/job/op_check.h"

namespace tessera {
namespace {

using fake_gpu::UsingCard;
using testing::HasSubstr;
using testing::Not;
using Calls = std::map<std::string, int>;

class GpuFaultsTest : public testing::Test {
 protected:
  static void OnGpu(const RankBody& body, int ranks = 1) {
    ForgetTrials();
    RunOnRanks(ranks, kUnchecked, body, /*host_of=*/nullptr, {fake_gpu::Device()});
  }

  // Expects two steps to give the CPU's losses, and returns the lines on the kernels.
  static std::string Train(const Texts& texts) {
    std::string kernels;
    OnGpu([&](World& world) {
      Job job = TryAlignedJob(world, texts).value();
      kernels = KernelsOf(job);
      World cpu;
      Job exact = TryAlignedJob(cpu, texts).value();
      EXPECT_TRUE(Near(at::tensor(TakeSteps(job, 2)), at::tensor(TakeSteps(exact, 2)), 0.03));
    });
    return kernels;
  }

  // Of the second step.
  static Calls CallsOf(const Texts& texts) {
    Calls calls;
    const UsingCard card({.on_call = [&](const std::string& call) { return ++calls[call] > 0; }});
    OnGpu([&](World& world) {
      Job job = TryAlignedJob(world, texts).value();
      TakeSteps(job, 1);
      calls.clear();
      TakeSteps(job, 1);
    });
    return calls;
  }
};

TEST_F(GpuFaultsTest, StartUpNamesTheBackEndOfEachCard) {
  EXPECT_THAT(Train({}), HasSubstr("cuDNN for causal attention"));
  EXPECT_THAT(Train({kPacked}), HasSubstr("FlashAttention-2 for attention in documents"));
  EXPECT_THAT(Train({Parallel("data { param_dtype: FLOAT32 }"), kPacked}),
              HasSubstr("memory-efficient attention for"));
  const UsingCard ampere({.capability = 80});
  const std::string kernels = Train({kExperts});
  EXPECT_THAT(kernels, HasSubstr("FlashAttention-2 for causal attention"));
  EXPECT_THAT(kernels, HasSubstr("plain ATen for grouped matmuls"));
}

TEST_F(GpuFaultsTest, AnOldCudnnIsNeverCalled) {
  const UsingCard card({.cudnn_version = 91002});
  EXPECT_THAT(Train({}), HasSubstr("FlashAttention-2 for causal attention"));
}

TEST_F(GpuFaultsTest, ACardBelowSm80TrainsWithoutOurKernels) {
  const UsingCard volta({.capability = 70});
  for (const Texts& texts : {Texts{kExperts, kPacked}, Texts{kAlignedEvoformer}}) {
    EXPECT_THAT(Train(texts), Not(HasSubstr("our GPU kernels")));
  }
}

TEST_F(GpuFaultsTest, ABackEndThatThrowsOrDiffersGivesWayToTheNext) {
  const UsingCard card({.on_call = [](const std::string& call) {
    TORCH_CHECK(call != "_scaled_dot_product_cudnn_attention", "no engine");
    return call != "_flash_attention_backward";
  }});
  EXPECT_THAT(Train({}),
              HasSubstr("memory-efficient attention for causal attention, as cuDNN failed: no "
                        "engine; FlashAttention-2 differed from the reference by 1.0e+00"));
}

// Uninitialized memory of the fake GPU is NaN.
TEST_F(GpuFaultsTest, EachKernelThatWritesNothingIsCaughtBeforeTheFirstStep) {
  const Texts fp8 = {"fp8 { enabled: true }"};
  const std::vector<std::pair<Texts, std::vector<std::string>>> models = {
      {{},
       {"Accumulate", "AdamW", "ColumnSums", "CrossEntropy", "Draw", "EmbeddingBackward", "Gate",
        "GateBackward", "GatherRows", "Norm", "NormBackward", "Rope", "addmm"}},
      {{kExperts}, {"Route", "RouteBackward", "ScatterRows", "_grouped_mm"}},
      {{"model { llama { qk_norm: PER_HEAD } }"}, {"NormRope", "NormRopeBackward"}},
      {{"model { llama { mixer: GATED_DELTA_NET } }"},
       {"ChunkDecays", "ChunkDecaysBackward", "Convolution", "ConvolutionBackward", "DeltaScan",
        "JoinChunks", "RowDots", "SplitChunks"}},
      {{"optimizer { muon {} }"}, {"Descent", "Momentum"}},
      {fp8, {"Amax", "Fp8Scales", "Quantize", "_scaled_mm"}},
      {{kAlignedEvoformer},
       {"LineAttention", "LineAttentionBackward", "SoftmaxStatistics", "SoftmaxStatisticsBackward",
        "Transpose"}}};
  for (const auto& [texts, kernels] : models) {
    for (const std::string& broken : kernels) {
      SCOPED_TRACE(broken);
      const UsingCard card({.on_call = [&](const std::string& call) { return call != broken; }});
      EXPECT_THAT(Train(texts), HasSubstr("Fallback"));
    }
  }
}

TEST_F(GpuFaultsTest, AKernelThatFailsAtOneWidthIsUsedAtNone) {
  for (const int faulty : {1, 3}) {
    // Each width's trial has two such launches.
    int launches = 0;
    const UsingCard card({.on_call = [&](const std::string& call) {
      return call != "Norm" || ++launches != faulty;
    }});
    const std::string kernels = Train({kAlignedEvoformer, "model { evoformer { msa_dim: 64 } }"});
    EXPECT_THAT(kernels, HasSubstr("plain ATen for norms, as"));
    EXPECT_THAT(kernels, Not(testing::ContainsRegex("our GPU kernels for [^\n]*norms")));
    EXPECT_EQ(launches, faulty + 1);
  }
}

TEST_F(GpuFaultsTest, AFaultOnOneRankMovesAllRanksOn) {
  std::atomic<std::thread::id> unlucky;
  const UsingCard card({.on_call = [&](const std::string& call) {
    return call != "Rope" || std::this_thread::get_id() != unlucky;
  }});
  OnGpu(
      [&](World& world) {
        if (world.rank() == 1) unlucky = std::this_thread::get_id();
        Job job = TryAlignedJob(world, {}).value();
        EXPECT_THAT(KernelsOf(job),
                    HasSubstr("plain ATen for RoPE, as our GPU kernels on rank 1 differed"));
        EXPECT_LT(TakeSteps(job, 1)[0], 7);
      },
      /*ranks=*/2);
}

TEST_F(GpuFaultsTest, WithNoFormThatPassesAndFitsTheRunStopsAndNamesTheOp) {
  const UsingCard card({.on_call = [](const std::string& call) {
    return call.find("attention") == std::string::npos;
  }});
  EXPECT_THAT(Train({}), HasSubstr("plain ATen for causal attention"));
  OnGpu([](World& world) {
    const std::string longest = "data { sequence_length: 65536 }";
    const absl::Status status = TryAlignedJob(world, {longest}, std::string(70'000, 'a')).status();
    EXPECT_THAT(status.message(), HasSubstr("Nothing is left to compute causal attention"));
    EXPECT_THAT(status.message(), HasSubstr("plain ATen would need 384 GiB"));
  });
}

TEST_F(GpuFaultsTest, AGraphThatDiffersOrWaitsIsDroppedAndNoStepIsLost) {
  const auto expect_eager = [](const Texts& texts, const std::string& reason,
                               const std::function<void()>& before_third) {
    OnGpu([&](World& world) {
      Texts eager_texts = texts;
      eager_texts.emplace_back("cuda_graph: false");
      Job eager = TryAlignedJob(world, eager_texts).value();
      TakeSteps(eager, 2);
      const std::vector<double> expected = TakeSteps(eager, 2);
      Job job = TryAlignedJob(world, texts).value();
      TakeSteps(job, 2);
      before_third();
      EXPECT_EQ(TakeSteps(job, 2), expected);
      EXPECT_FALSE(job.graph().is_replaying());
      EXPECT_THAT(job.graph().TakeMessage(), HasSubstr(reason));
    });
  };
  // The step's third such launch is the replay's.
  int until_fault = -1;
  const UsingCard card({.on_call = [&](const std::string& call) {
    return call != "EmbeddingBackward" || until_fault-- != 0;
  }});
  expect_eager({}, "its first replay gave other gradients", [&] { until_fault = 2; });
  const UsingCard ampere({.capability = 80});
  expect_eager({kExperts}, "the host needs values", [] {});
}

TEST_F(GpuFaultsTest, WeightsThatChangeBehindTheOptimizerAreRoundedAgain) {
  OnGpu([](World& world) {
    Job job = TryAlignedJob(world, {}).value();
    for (const int steps : {1, 3}) {
      TakeSteps(job, steps);
      for (const auto& [name, region, values] : job.engine().State()) {
        if (name == "lm_head.weight") values.detach().zero_();
      }
      EXPECT_NEAR(TakeSteps(job, 1)[0], std::log(259), 1e-5);
    }
    EXPECT_TRUE(job.graph().is_replaying());
  });
}

TEST_F(GpuFaultsTest, SiblingLayersAreOneMatmulInBackwardTooEvenIfRecomputed) {
  for (const char* const option :
       {"", "recompute { every: 1 }", "model { llama { attention_bias: true mlp_bias: true } }"}) {
    Calls calls = CallsOf({option});
    // Those into float32, for the gradients of QKV, the output, gate and up, down, and the head.
    EXPECT_EQ(calls["mm"], 5) << option;
    EXPECT_EQ(calls["AdamW"], 2) << option;
  }
  EXPECT_EQ(CallsOf({"data { micro_batch_size: 1 }"})["addmm"], 4);
  EXPECT_EQ(CallsOf({kExperts})["_grouped_mm"], 6);
  // The outer product's, and one after each triangle multiplication, both ways.
  EXPECT_EQ(CallsOf({kAlignedEvoformer})["Transpose"], 6);
}

}  // namespace
}  // namespace tessera
