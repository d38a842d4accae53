// A Gated DeltaNet over several chunks of the delta rule, which the random layouts' samples are too
// short for, has the gradients of one rank.
#include <ATen/ATen.h>

#include <string>
#include <utility>

#include "tests/support/jobs.h"
#include "tests/support/platform.h"

namespace tessera {
namespace {

constexpr const char* kHybrid = R"pb(
  model {
    llama {
      attention_output_gate: true
      layer_overrides { all_but_every: 2 mixer: GATED_DELTA_NET }
      delta_net { key_heads: 2 value_heads: 4 key_dim: 6 value_dim: 5 }
    }
  }
  data { global_batch_size: 2 }
  parallelism { data { param_dtype: FLOAT64 } }
)pb";

class HybridSweep : public testing::TestWithParam<Platform> {
 protected:
  // The examples have 1 to 250 tokens, so some span more than two ranks.
  static WholeTensors GradientsOf(World& world, const Texts& texts) {
    const auto add_examples = [](Registry& registry) {
      std::string text;
      for (const int length : {250, 1, 2, 70, 3, 129, 64, 200, 5}) {
        for (int i = 1; i < length; ++i) text += static_cast<char>('a' + (i * i + length) % 23);
        text += '\n';
      }
      AddLinesAsExamples(registry, text);
    };
    Job job = TryJob(world, texts, add_examples).value();
    return Gradients(job, 1);
  }

  static void ExpectAsOneRank(int ranks, const std::string& layout, const std::string& data) {
    if (ranks > GetParam().max_ranks) GTEST_SKIP() << "It takes " << ranks << " ranks.";
    GetParam().Run(ranks, [&](World& world) {
      const WholeTensors actual = GradientsOf(world, {kHybrid, data, Parallel(layout)});
      if (world.rank() > 0) return;
      World alone;
      for (const auto& [name, wanted] : GradientsOf(alone, {kHybrid, data, "kernels: ATEN"})) {
        ASSERT_TRUE(Near(actual.at(name), wanted, 1e-10)) << name << " with " << layout << data;
      }
    });
  }
};

TEST_P(HybridSweep, TheChunksOnAnyLayoutGiveTheRecurrenceOnOneRank) {
  for (const char* const data :
       {"data { sequence_length: 283 }", "data { sequence_length: 283 pack: true }"}) {
    ExpectAsOneRank(3, "context { degree: 3 method: RING }", data);
    ExpectAsOneRank(4, "context { degree: 2 } tensor { degree: 2 }", data);
  }
}

// The parts have 2, 2, 1 and 0 tokens, and the convolution reaches back 3.
TEST_P(HybridSweep, TheConvolutionsEdgeMaySpanSeveralRanks) {
  ExpectAsOneRank(4, "context { degree: 4 }", "data { sequence_length: 5 }");
}

INSTANTIATE_TEST_SUITE_P(Platforms, HybridSweep, testing::ValuesIn(Platforms()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tessera
