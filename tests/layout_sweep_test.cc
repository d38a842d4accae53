// The promise that a layout never changes the result, on a Llama in which no size divides evenly.
#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "tests/ranks.h"
#include "trainer/built_ins.h"
#include "trainer/comparison.h"
#include "trainer/config/merged_config.h"
#include "trainer/job.h"

namespace tessera {
namespace {

using Quantity = DataParallelEngine::Quantity;

constexpr const char* kModel = R"pb(
  model {
    llama {
      vocab_size: 259
      dim: 38
      layers: 2
      heads: 4
      kv_heads: 2
      head_dim: 10
      ffn_dim: 53
      attention_bias: true
      mlp_bias: true
      dropout: 0.1
      init_std: 0.1
    }
  }
  data { sequence_length: 9 global_batch_size: 7 }
  optimizer { learning_rate: 3e-3 }
  seed: 7
)pb";

struct Case {
  int replicas;
  int shards;
  int tensor;
  bool sequence_parallel;

  int ranks() const { return replicas * shards * tensor; }
  std::string kind() const {
    if (replicas == 1) return "FSDP";
    return shards == 1 ? "DDP" : "HSDP";
  }

  std::string Config() const {
    return absl::StrCat("parallelism { data { name: ", kind(), " num_replicas: ", replicas,
                        " } tensor { degree: ", tensor,
                        " sequence_parallel: ", sequence_parallel ? "true" : "false",
                        " } } data { micro_batch_size: 2 }");
  }
};

std::vector<Case> Cases() {
  std::vector<Case> cases = {{3, 1, 1}, {8, 1, 1}, {1, 3, 1}, {1, 8, 1}, {2, 3, 1}, {4, 2, 1}};
  for (const bool sequence_parallel : {false, true}) {
    for (Case layout : std::vector<Case>{{1, 1, 2},
                                         {3, 1, 2},
                                         {1, 3, 2},
                                         {2, 2, 2},
                                         {1, 1, 4},
                                         {2, 1, 4},
                                         {1, 2, 4},
                                         {2, 2, 4}}) {
      layout.sequence_parallel = sequence_parallel;
      cases.push_back(layout);
    }
  }
  return cases;
}

// What the first rank saw of a run.
struct Trace {
  WholeTensors initial_weights;
  std::vector<double> losses;
  std::vector<double> norms;
  std::vector<WholeTensors> gradients;  // Of the first 3 steps.
};

Trace Train(int ranks, const WorldOptions& options, const std::vector<std::string>& texts,
            int steps) {
  MergedConfig config;
  EXPECT_TRUE(config.MergeText(kModel, "the model").ok());
  for (const std::string& text : texts)
    EXPECT_EQ(config.MergeText(text, "a case"), absl::OkStatus());
  Registry registry;
  AddBuiltIns(registry);

  std::vector<Trace> traces(ranks);
  RunOnRanks(ranks, options, [&](World& world) {
    Trace& trace = traces[world.rank()];
    Job job = Job::Create(config.config(), registry, world).value();
    trace.initial_weights = CollectWhole(job.engine(), Quantity::kWeights);
    for (int step = 0; step < steps; ++step) {
      const Job::Gradients gradients = job.Backpropagate();
      trace.losses.push_back(gradients.losses.total);
      trace.norms.push_back(gradients.norm);
      if (step < 3) trace.gradients.push_back(CollectWhole(job.engine(), Quantity::kGradients));
      EXPECT_TRUE(job.Update(gradients).ok());
    }
  });
  // Ranks that differ in one bit would drift apart for good.
  for (const Trace& trace : traces) {
    EXPECT_EQ(trace.losses, traces[0].losses);
    EXPECT_EQ(trace.norms, traces[0].norms);
    for (const auto& [name, gradient] : trace.gradients.at(std::min(steps, 3) - 1)) {
      EXPECT_TRUE(Equal(gradient, traces[0].gradients.back().at(name))) << name;
    }
  }
  return traces[0];
}

void ExpectAllNear(const WholeTensors& actual, const WholeTensors& expected, double tolerance) {
  EXPECT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected)
    EXPECT_TRUE(Near(actual.at(name), tensor, tolerance)) << name;
}

std::string InDtype(const std::string& dtype) {
  return "parallelism { data { param_dtype: " + dtype + " } }";
}

class LayoutSweepTest : public testing::TestWithParam<Case> {
 protected:
  static void ExpectOneRanksFloat64(const WorldOptions& options, const std::string& variant) {
    const Trace expected = Train(1, kUnchecked, {InDtype("FLOAT64"), variant}, 3);
    const Trace actual =
        Train(GetParam().ranks(), options, {InDtype("FLOAT64"), variant, GetParam().Config()}, 3);
    ExpectAllNear(actual.initial_weights, expected.initial_weights, 0);
    EXPECT_TRUE(Near(Values(actual.losses), Values(expected.losses), 1e-10));
    EXPECT_TRUE(Near(Values(actual.norms), Values(expected.norms), 1e-10));
    for (int step = 0; step < 3; ++step)
      ExpectAllNear(actual.gradients.at(step), expected.gradients.at(step), 1e-10);
  }

  static void ExpectOneRanksFloat32(const WorldOptions& options) {
    static const Trace expected = Train(1, kUnchecked, {}, 20);
    const Trace actual = Train(GetParam().ranks(), options, {GetParam().Config()}, 20);
    ExpectAllNear(actual.initial_weights, expected.initial_weights, 0);
    EXPECT_TRUE(Near(Values(actual.losses), Values(expected.losses), 1e-4));
    EXPECT_LT(actual.losses.back(), actual.losses.front() - 1);
  }
};

INSTANTIATE_TEST_SUITE_P(Layouts, LayoutSweepTest, testing::ValuesIn(Cases()),
                         [](const auto& test) {
                           const Case& layout = test.param;
                           return absl::StrCat(layout.kind(), layout.replicas, "x", layout.shards,
                                               "_TP", layout.tensor,
                                               layout.sequence_parallel ? "_SP" : "");
                         });

constexpr const char* kTied = "model { llama { tie_embeddings: true } }";

TEST_P(LayoutSweepTest, Float64OnSharedMemory) {
  for (const char* const variant : {"", kTied}) ExpectOneRanksFloat64(kUnchecked, variant);
}

TEST_P(LayoutSweepTest, Float64OnTheCheckedBackend) {
  for (const char* const variant : {"", kTied}) ExpectOneRanksFloat64(kChecked, variant);
}

TEST_P(LayoutSweepTest, Float64OnGloo) {
  ExpectOneRanksFloat64({.backend = BackendKind::kGloo, .timeout = kTestTimeout}, kTied);
}

TEST_P(LayoutSweepTest, Float32Over20Steps) { ExpectOneRanksFloat32(kUnchecked); }

TEST_P(LayoutSweepTest, Float32Over20StepsOnTheCheckedBackend) { ExpectOneRanksFloat32(kChecked); }

TEST_P(LayoutSweepTest, TheFastPathIsWithinThreeTimesTheErrorOfAten) {
  const WholeTensors exact = Train(1, kUnchecked, {InDtype("FLOAT64")}, 1).gradients[0];
  for (const std::string dtype : {"FLOAT32", "BFLOAT16"}) {
    const auto twin = RelativeDifferences(
        Train(1, kUnchecked, {InDtype(dtype), "kernels: ATEN"}, 1).gradients[0], exact);
    const auto fast = RelativeDifferences(
        Train(GetParam().ranks(), kUnchecked, {InDtype(dtype), GetParam().Config()}, 1)
            .gradients[0],
        exact);
    double worst = 0;
    for (const auto& [name, error] : fast) {
      EXPECT_LE(error, 3 * twin.at(name)) << name << " in " << dtype;
      worst = std::max(worst, error / twin.at(name));
    }
    RecordProperty(dtype, absl::StrCat(worst));
  }
}

}  // namespace
}  // namespace tessera
