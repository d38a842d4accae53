// What fp8 and its options send, and how near to each other they train.
#include <gmock/gmock.h>

#include <algorithm>
#include <string>

#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tests/support/traffic.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* kFp8 = "fp8 { enabled: true }";

int64_t ScaleCollectives(const Texts& texts) {
  return std::ranges::count_if(
      RecordStep(texts), [](const Event& event) { return event.group == "fp8" && !event.is_wait; });
}

TEST(Fp8OptionsTest, LayersThatShareAnInputShareACollectiveForTheirScales) {
  EXPECT_EQ(ScaleCollectives({}), 0);
  EXPECT_EQ(ScaleCollectives({kFp8}), 2 * 8);
  EXPECT_EQ(ScaleCollectives({kFp8, "fp8 { skip_modules: '*.self_attn' }"}), 2 * 4);
}

TEST(Fp8OptionsTest, TheCheckpointWrapperRepeatsNoCollectiveForAScale) {
  for (const std::string reentrant : {"true", "false"}) {
    const std::string fields =
        "activation_checkpointing: true activation_checkpointing_reentrant: " + reentrant;
    EXPECT_EQ(ScaleCollectives({kFp8, Fsdp(fields)}), 2 * 12);
    EXPECT_EQ(ScaleCollectives({kFp8, Fsdp(fields + " te_checkpoint_wrapper: true")}), 2 * 8);
  }
}

TEST(Fp8OptionsTest, WeightsAreGatheredInHalfTheBytesOfBFloat16) {
  const auto bytes = [](const std::string& fields) {
    size_t sum = 0;
    for (const auto& [group, call, is_wait] :
         RecordStep({kFp8, "model { llama { dim: 16 ffn_dim: 16 } }",
                     Fsdp("mixed_precision: DEFAULT ignored_modules: ['*norm', '*.bias', "
                          "'*tokens', 'lm_head'] " +
                          fields)})) {
      if (!is_wait && call.kind == Call::Kind::kAllGather) sum += call.input.nbytes();
    }
    return sum;
  };
  EXPECT_GT(bytes(""), 0);
  EXPECT_EQ(2 * bytes("te_shard_fp8_weight: true"), bytes(""));
}

TEST(Fp8OptionsTest, TheTwoOptionsChangeNoBit) {
  RunOnRanks(4, [](World& world) {
    for (const std::string mode : {"FULL", "DEFAULT"}) {
      Texts texts = {kFp8, Tensor("degree: 2"),
                     Fsdp("activation_checkpointing: true mixed_precision: " + mode)};
      const WholeTensors wanted = Gradients(world, texts, 1);
      texts.push_back(Fsdp("te_shard_fp8_weight: true te_checkpoint_wrapper: true"));
      for (const auto& [name, gradient] : Gradients(world, texts, 1)) {
        // Other buckets cut the norm's sum elsewhere.
        EXPECT_TRUE(Near(gradient, wanted.at(name), name == "the norm" ? 1e-6 : 0)) << name;
      }
    }
  });
}

// Where a last bit differs, fp8 may round otherwise, and so then may every later layer.
TEST(Fp8OptionsTest, LayoutsAgreeWithinTheStatedBoundInEveryDtype) {
  for (const std::string dtype : {"FLOAT64", "FLOAT32", "BFLOAT16"}) {
    Texts texts = {kFp8,
                   "model { llama { dim: 64 head_dim: 16 ffn_dim: 96 init_std: 0.02 } } data { "
                   "sequence_length: 32 } parallelism { data { param_dtype: " +
                       dtype + " } }"};
    World alone;
    const WholeTensors wanted = Gradients(alone, texts, 1);
    texts.push_back(Tensor("degree: 2 enable_async: true") + "data { micro_batch_size: 1 }");
    RunOnRanks(4, [&](World& world) {
      for (const auto& [name, difference] :
           RelativeDifferences(Gradients(world, texts, 1), wanted)) {
        EXPECT_LT(difference, name == "the loss" ? 1e-3 : 0.3) << name << " in " << dtype;
      }
    });
  }
}

TEST(Fp8OptionsTest, AnOptionWithNothingToActOnIsRefused) {
  World world;
  const auto error = [&](const Texts& texts) { return TryJob(world, texts).status().ToString(); };
  EXPECT_THAT(error({Fsdp("te_shard_fp8_weight: true")}),
              AllOf(HasSubstr("te_shard_fp8_weight"), HasSubstr("fp8.enabled is false")));
  EXPECT_THAT(error({Fsdp("te_checkpoint_wrapper: true")}),
              AllOf(HasSubstr("te_checkpoint_wrapper"), HasSubstr("fp8.enabled is false")));
  EXPECT_THAT(error({kFp8, Fsdp("te_checkpoint_wrapper: true")}),
              HasSubstr("nothing is recomputed"));
  EXPECT_THAT(error({kFp8, "fp8 { skip_modules: 'lm_head' }"}), HasSubstr("matches none"));
  EXPECT_THAT(error({kFp8, "fp8 { skip_modules: '*' }"}), HasSubstr("no linear layer"));
}

}  // namespace
}  // namespace tessera
