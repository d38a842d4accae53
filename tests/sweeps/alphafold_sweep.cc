// No layout changes an AlphaFold's losses or gradients.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/jobs.h"
#include "tests/support/platform.h"
#include "tests/support/proteins.h"
#include "trainer/data/protein/protein_source.h"

namespace tessera {
namespace {

struct Case {
  std::string name;
  int ranks;
  Texts layout;
  std::string variant;  // The one rank has this too.
};

constexpr const char* kClipped = "optimizer { max_sample_grad_norm: 0.1 }";

std::vector<Case> Cases() {
  const auto axial = [](int degree) {
    return Parallel(absl::StrCat("axial { degree: ", degree, " }"));
  };
  const std::string recompute = "recompute { stages: '*' }";
  return {
      {"Axial2", 2, {axial(2)}},
      {"Axial3Recomputed", 3, {axial(3), recompute}},
      {"Axial8WithEmptyShards", 8, {axial(8)}},
      {"Tensor2", 2, {Tensor("degree: 2 sequence_parallel: false")}},
      {"Fsdp2Axial2Tensor2", 8, {axial(2), Tensor("degree: 2"), recompute}},
      {"Ddp4WithAnIdleRank", 4, {Parallel("data { name: DDP }")}},
      {"Pipeline2Axial2",
       4,
       {axial(2), Parallel("pipeline { degree: 2 }"), "data { micro_batch_size: 1 }"},
       "model { alphafold { recycles: 0 } }"},
      {"ClippedFsdp2Axial2", 4, {axial(2)}, kClipped},
      {"ClippedDdp2Tensor2", 4, {Tensor("degree: 2"), Parallel("data { name: DDP }")}, kClipped}};
}

WholeTensors Train(World& world, const std::string& variant, const Texts& layout = {}) {
  Texts texts = {kTinyAlphaFold, Parallel("data { param_dtype: FLOAT64 }"), variant};
  texts.insert(texts.end(), layout.begin(), layout.end());
  Job job = TryJob(world, texts, [&](Registry& registry) {
              registry.AddSource<config::Data>([=](const config::Data&, const SourceRequest&) {
                return MakeProteinSource(
                    ThreeProteins({.all_atoms = true, .templates = true}),
                    {{3, 7, 0.4, 1, {{.passes = 3, .extra_sequences = 5, .templates = 2}}}});
              });
            }).value();
  return Gradients(job, 3);
}

class AlphaFoldSweep : public testing::TestWithParam<std::tuple<Platform, Case>> {};

TEST_P(AlphaFoldSweep, Float64) {
  const Case& test = std::get<1>(GetParam());
  std::get<0>(GetParam()).Run(test.ranks, [&](World& world) {
    const WholeTensors actual = Train(world, test.variant, test.layout);
    if (world.rank() > 0) return;
    World cpu;
    const WholeTensors expected = Train(cpu, test.variant);
    EXPECT_EQ(actual.size(), expected.size());
    for (const auto& [name, tensor] : expected) {
      EXPECT_TRUE(Near(actual.at(name), tensor, 1e-10)) << name;
    }
  });
}

std::vector<std::tuple<Platform, Case>> Places() {
  std::vector<std::tuple<Platform, Case>> places;
  for (const Platform& platform : Platforms()) {
    for (const Case& test : Cases()) {
      if (test.ranks < platform.min_ranks_in_sweep || test.ranks > platform.max_ranks_in_sweep)
        continue;
      if (test.ranks > platform.max_ranks || (platform.is_slow && test.name != "Axial2")) continue;
      places.emplace_back(platform, test);
    }
  }
  return places;
}

INSTANTIATE_TEST_SUITE_P(Layouts, AlphaFoldSweep, testing::ValuesIn(Places()),
                         [](const auto& test) {
                           return absl::StrCat(std::get<0>(test.param).name, "_",
                                               std::get<1>(test.param).name);
                         });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(AlphaFoldSweep);

}  // namespace
}  // namespace tessera
