// Options that should not change the result do not: seeded random combinations of them and of
// layouts give the gradients of one rank.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/jobs.h"
#include "tests/support/platform.h"
#include "tests/support/rng.h"

namespace tessera {
namespace {

class Draw : Rng {
 public:
  Draw(int seed, int ranks) : Rng(seed), is_llama_(seed % 4 != 3), is_fp8_(OneIn(3)) {
    const int tensor = std::min(ranks, OneOf<int>({1, 2, 2, is_llama_ ? 4 : 2}));
    const int axial = !is_llama_ && ranks > tensor && OneIn(2) ? 2 : 1;
    model_ = {
        is_llama_ ? "model { llama { dropout: 0.1 " + Any({"", "tie_embeddings: true"}) + "} }"
                  : kTinyEvoformer,
        "parallelism { data { param_dtype: FLOAT64 } }", is_fp8_ ? "fp8 { enabled: true }" : ""};
    options_ = {absl::StrCat("parallelism { axial { degree: ", axial, " } }"),
                Tensor(absl::StrCat("tensor_parallel_degree: ", tensor, " ", TensorFields())),
                Fsdp(FsdpFields(ranks / tensor / axial))};
    const std::string recompute = Any(
        {"", "every: 1", "every: 2 selective: true", "stages: '*' selective: true", "stages: '*'"});
    options_.push_back("recompute { " + recompute + "}");
    if (is_fp8_ && recompute != " " && OneIn(2)) {
      options_.push_back(Fsdp("te_checkpoint_wrapper: true"));
    }
    // In fp8, a micro-batch has scales of its own.
    if (OneIn(2)) {
      options_.push_back(is_fp8_ ? Fsdp("te_shard_fp8_weight: true")
                                 : "data { micro_batch_size: 1 }");
    }
  }

  const Texts& model() const { return model_; }
  Texts All() const {
    Texts all = model_;
    all.insert(all.end(), options_.begin(), options_.end());
    return all;
  }

 private:
  std::string FsdpFields(int data_ranks) {
    const std::string two = data_ranks > 1 ? "2" : "1";
    std::string fields;
    for (const Texts& choices : std::vector<Texts>{
             {"", "sharding_strategy: SHARD_GRAD_OP", "sharding_strategy: NO_SHARD",
              "sharding_strategy: _HYBRID_SHARD_ZERO2 data_parallel_shard_degree: " + two,
              "process_group: 'mod" + two + "'", "data_parallel_replicate_degree: " + two},
             {"", "forward_prefetch: false", "forward_prefetch_limit: 3"},
             {"", "backward_prefetch: NONE", "backward_prefetch: BACKWARD_POST",
              "backward_prefetch_limit: 2",
              "backward_prefetch: BACKWARD_POST backward_prefetch_limit: 9"},
             {"", "activation_checkpointing_reentrant: false"},
             {"", "activation_cpu_offload: true"},
             {"", "cpu_offload: true"},
             {"", "limit_all_gathers: false"},
             {"", "", "auto_wrap: false", "auto_wrap: false wrap: '*.0'"},
             {"", "ignored_modules: ['*norm', '*embed*']"},
             {"", "sync_module_states: false"}}) {
      fields += Any(choices);
    }
    return fields;
  }

  std::string TensorFields() {
    std::string fields =
        Any({"", "sequence_parallel: false", "enable_async: true", "enable_async: true"});
    if (OneIn(2)) return fields;
    const auto add = [&](const std::string& pattern, const Texts& styles, const Texts& inputs) {
      fields += "layer_plan { pattern: '" + pattern + "' style: " + Any(styles);
      if (OneIn(4)) fields += "input_layout: " + Any(inputs);
      if (OneIn(4)) fields += "output_layout: " + Any({"WHOLE", "BY_SEQUENCE", "BY_FEATURE"});
      fields += "} ";
    };
    const Texts layouts = {"WHOLE", "BY_SEQUENCE", "BY_FEATURE"};
    const Texts linears = is_llama_
                              ? Texts{"*.up_proj", "*.q_proj",    "*.k_proj",   "*.v_proj",
                                      "*.o_proj",  "*.gate_proj", "*.down_proj"}
                              : Texts{"*transition.linear_1", "*transition.linear_2", "*.linear_q",
                                      "*.linear_v",           "*.mha.linear_g",       "*.linear_o"};
    add(linears[0], {"COLUMN_WISE", "ROW_WISE"}, layouts);
    for (size_t i = 1; i < linears.size(); ++i) {
      add(linears[i], {"COLUMN_WISE", "ROW_WISE", "SEQUENCE_PARALLEL", "REPLICATED"}, layouts);
    }
    if (OneIn(2)) add("*norm*", {"SEQUENCE_PARALLEL", "REPLICATED"}, {"WHOLE", "BY_SEQUENCE"});
    if (is_llama_ && OneIn(2)) add("*.embed_tokens", {"COLUMN_WISE", "ROW_WISE"}, {"WHOLE"});
    if (is_llama_ && model_[0].find("tie_") == std::string::npos) {
      add("lm_head", {"COLUMN_WISE", "ROW_WISE", "SEQUENCE_PARALLEL"}, layouts);
    }
    return fields;
  }

  bool is_llama_;
  bool is_fp8_;
  Texts model_;  // All that may change the result.
  Texts options_;
};

using Place = std::tuple<Platform, int>;  // With a seed.

std::vector<Place> Places() {
  std::vector<Place> places;
  for (const Platform& platform : Platforms()) {
    // Each platform has other seeds.
    for (int i = 0; i < platform.option_draws; ++i) places.emplace_back(platform, places.size());
  }
  return places;
}

class OptionSweep : public testing::TestWithParam<Place> {};

void ExpectGradientsOfOneRank(const Place& place, const std::string& more) {
  const auto& [platform, seed] = place;
  const int ranks = std::min(platform.max_ranks, 4);
  const Draw draw(seed, ranks);
  const auto with_more = [&](Texts texts) {
    texts.push_back(more);
    return texts;
  };
  platform.Run(ranks, [&](World& world) {
    const WholeTensors actual = Gradients(world, with_more(draw.All()));
    if (world.rank() > 0) return;
    World alone;
    for (const auto& [name, wanted] : Gradients(alone, with_more(draw.model()))) {
      ASSERT_TRUE(Near(actual.at(name), wanted, 1e-10)) << name;
    }
  });
  if (testing::Test::HasFailure()) ADD_FAILURE() << absl::StrJoin(draw.All(), "\n");
}

TEST_P(OptionSweep, GivesTheGradientsOfOneRank) { ExpectGradientsOfOneRank(GetParam(), ""); }

TEST_P(OptionSweep, GivesTheGradientsOfOneRankWithLora) {
  ExpectGradientsOfOneRank(
      GetParam(), "lora { rank: 3 alpha: 2 modules: '*' } optimizer { learning_rate: 0.01 }");
}

INSTANTIATE_TEST_SUITE_P(Draws, OptionSweep, testing::ValuesIn(Places()), [](const auto& test) {
  return absl::StrCat(std::get<0>(test.param).name, "_", std::get<1>(test.param));
});

}  // namespace
}  // namespace tessera
