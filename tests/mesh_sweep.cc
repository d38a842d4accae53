// Seeded random layouts over all axes give the losses and gradients of one rank, and resume each
// other's checkpoints.
#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/dice.h"
#include "tests/jobs.h"
#include "tests/platform.h"
#include "tests/soak.h"
#include "trainer/base/agree.h"
#include "trainer/checkpoint/checkpoints.h"

namespace tessera {
namespace {

constexpr int kHeads = 12;
constexpr int kStages = 5;  // Of either model.

// All that may change the result.
struct Subject {
  explicit Subject(Dice& dice)
      : is_llama(!dice.OneIn(8)), is_fp8(dice.OneIn(8)), is_tied(dice.OneIn(2)) {
    has_experts = is_llama && dice.OneIn(2);
    has_mlp = is_llama && (!has_experts || dice.OneIn(2));
    texts = {Parallel("data { param_dtype: FLOAT64 }"), is_fp8 ? "fp8 { enabled: true }" : ""};
    if (!is_llama) {
      texts.insert(texts.end(), {kTinyEvoformer, "model { evoformer { blocks: 3 } }"});
      return;
    }
    std::string llama =
        absl::StrCat("layers: 3 head_dim: 2 dropout: 0.1 heads: ", kHeads, " kv_heads: ");
    llama += dice.Any({"1", "2", "3", "4", "12"});
    llama += dice.Any({"", "", "sliding_window: 3"});
    if (is_tied) llama += "tie_embeddings: true ";
    if (has_experts) {
      absl::StrAppend(&llama,
                      "mlp_bias: false moe { experts: 5 balance_weight: 0.3 shared_experts: ",
                      has_mlp ? 2 : 0, " top_k: ", dice.Any({"1", "2", "3"}), "}");
    }
    texts.push_back("model { llama { " + llama + " } } data { global_batch_size: 7 }");
  }

  bool is_llama;
  bool is_fp8;
  bool is_tied;
  bool has_experts;
  bool has_mlp;
  Texts texts;
};

class Draw {
 public:
  Draw(Dice& dice, const Subject& subject, int most_ranks)
      : dice_(dice), most_ranks_(most_ranks), texts_(subject.texts) {
    do {
      DrawDegrees(subject.is_llama);
    } while (ranks() > most_ranks_ || ranks() * 4 <= most_ranks_ ||
             (subject.is_llama && kHeads % (tensor_ * sequence_) != 0));
    Add(absl::StrCat("tensor { degree: ", tensor_, " ",
                     dice.Any({"", "sequence_parallel: false", "enable_async: true"}), "}"));
    Add(absl::StrCat(subject.is_llama ? "context" : "axial", " { degree: ", sequence_, " }"));
    const char* const unsharded = dice.OneIn(2) ? "DDP" : "HSDP";
    const char* const name = shards_ == 1 ? unsharded : "HSDP";
    Add(absl::StrCat("data { num_replicas: ", replicas_, " name: ", replicas_ == 1 ? "FSDP" : name,
                     " }"));
    Add(dice.Any({"", "", "axis_order: ['dp_replicate', 'dp_shard']",
                  "axis_order: ['tensor', 'context', 'dp_shard', 'axial']"}));
    AddPipeline();
    if (subject.is_llama) AddModules(subject);
    AddOptions(subject);
  }

  int ranks() const { return pipeline_ * replicas_ * shards_ * sequence_ * tensor_; }
  const Texts& texts() const { return texts_; }

 private:
  void Add(const std::string& fields) { texts_.push_back(Parallel(fields)); }

  int DivisorOf(int number) {
    std::vector<int> divisors;
    for (int d = 1; d <= number; ++d) {
      if (number % d == 0) divisors.push_back(d);
    }
    return dice_.OneOf(divisors);
  }

  void DrawDegrees(bool is_llama) {
    pipeline_ = dice_.OneOf<int>({1, 1, 2, 2, 2, 3, 4, kStages});
    replicas_ = dice_.OneOf<int>({1, 1, 2, 3});
    shards_ = dice_.OneOf<int>({1, 2, 2, 3});
    sequence_ = dice_.OneOf<int>({1, 1, 2, 2, 3, 4});
    tensor_ = is_llama ? dice_.OneOf<int>({1, 2, 2, 3, 4}) : dice_.OneOf<int>({1, 2});
  }

  void AddPipeline() {
    Texts schedules = {"schedule: GPIPE", "schedule: ONE_F_ONE_B"};
    if (pipeline_ == 2) {
      schedules.insert(schedules.end(), {"schedule: INTERLEAVED_1F1B", "schedule: INTERLEAVED_1F1B",
                                         "split_before: '*s.0'"});
    }
    Add(absl::StrCat("pipeline { degree: ", pipeline_, " ", dice_.Any(schedules), "}"));
  }

  void AddModules(const Subject& subject) {
    const int stage = ranks() / pipeline_;
    for (const std::string module : {"o_proj", "mlp", "lm_head"}) {
      if (dice_.OneIn(3) || (module == "mlp" && !subject.has_mlp)) continue;
      Add(absl::StrCat(module, " { tensor_degree: ", DivisorOf(stage), " }"));
    }
    if (!subject.has_experts) return;
    const int experts = DivisorOf(stage);
    Add(absl::StrCat("expert { degree: ", experts, " tensor_degree: ", DivisorOf(stage / experts),
                     " }"));
  }

  void AddOptions(const Subject& subject) {
    // In fp8, a micro-batch has scales of its own.
    texts_.push_back(subject.is_fp8 ? dice_.Any({"", Fsdp("te_shard_fp8_weight: true")})
                                    : dice_.Any({"", "data { micro_batch_size: 1 }",
                                                 "data { micro_batch_size: 2 }"}));
    texts_.push_back(
        dice_.Any({"", "", "recompute { stages: '*' }", "recompute { every: 2 selective: true }"}));
    for (const std::string field :
         {"activation_checkpointing_reentrant: false", "activation_cpu_offload: true",
          "cpu_offload: true", "auto_wrap: false wrap: '*s.1'",
          "ignored_modules: ['*norm*', '*embed*', '*.1']", "forward_prefetch_limit: 2"}) {
      if (dice_.OneIn(5)) texts_.push_back(Fsdp(field));
    }
    if (replicas_ == 1 && dice_.OneIn(3)) {
      texts_.push_back(Fsdp("sharding_strategy: SHARD_GRAD_OP"));
    }
    if (!subject.is_llama || !dice_.OneIn(4)) return;
    std::string plan;
    const auto add = [&](const std::string& pattern, const Texts& styles) {
      plan += "layer_plan { pattern: '" + pattern + "' style: " + dice_.Any(styles) + "} ";
    };
    const Texts split = {"COLUMN_WISE", "ROW_WISE"};
    for (const char* const pattern : {"*.o_proj", "*.embed_tokens"}) add(pattern, split);
    if (subject.has_mlp) add("*.up_proj", split);
    if (!subject.is_tied) add("lm_head", split);
    add("*_proj", {"COLUMN_WISE", "ROW_WISE", "SEQUENCE_PARALLEL", "REPLICATED"});
    add("*norm", {"SEQUENCE_PARALLEL", "REPLICATED"});
    texts_.push_back(Tensor(plan));
  }

  Dice& dice_;
  int most_ranks_;
  int pipeline_ = 1;
  int replicas_ = 1;
  int shards_ = 1;
  int sequence_ = 1;  // The context degree of a Llama, or the axial degree of an Evoformer.
  int tensor_ = 1;
  Texts texts_;
};

void ExpectAsOnOneRank(const WholeTensors& actual, const Texts& subject, int steps) {
  World alone;
  const WholeTensors all = Gradients(alone, subject, steps);
  EXPECT_EQ(actual.size(), all.size());
  for (const auto& [name, wanted] : all) ASSERT_TRUE(Near(actual.at(name), wanted, 1e-10)) << name;
}

// The first layout takes a step and saves it. The gradients after the second layout's update show
// the weights, the moments and the data's position.
void ExpectToResume(const Platform& platform, const Texts& subject,
                    const std::pair<int, Texts>& first, const std::pair<int, Texts>& second) {
  const auto folder = [](World& world) {
    return BroadcastText(world.Everyone(), absl::StrCat(testing::TempDir(), "mesh-", getpid()), 0);
  };
  platform.Run(first.first, [&](World& world) {
    Job job = TryJob(world, first.second).value();
    const WholeTensors actual = Gradients(job, 1);
    job.Update();
    EXPECT_EQ(Checkpoints::Open(world, folder(world), {.one_file = second.first % 3 == 0})
                  ->Save(job.State(), {1, {{"position", job.position()}}}),
              absl::OkStatus());
    if (world.rank() == 0) ExpectAsOnOneRank(actual, subject, 1);
  });
  platform.Run(second.first, [&](World& world) {
    const std::string path = folder(world);
    const Checkpoint checkpoint = Checkpoint::Find(world.Everyone(), path).value().value();
    Origin origin{
        .resumes = true, .steps_done = 1, .position = checkpoint.notes().counters.at("position")};
    origin.stored = checkpoint.stored();
    Job job = TryJob(world, second.second, nullptr, origin).value();
    const WholeTensors actual = Gradients(job, 2);
    if (world.rank() > 0) return;
    std::filesystem::remove_all(path);
    ExpectAsOnOneRank(actual, subject, 3);
  });
}

using Place = std::tuple<Platform, int>;  // With a seed.

// Each draws two layouts.
std::vector<Place> Places() {
  std::vector<Place> places;
  for (const Platform& platform : Platforms()) {
    const int draws = platform.mesh_draws * (Soaks() ? 8 : 1);
    for (int i = 0; i < draws / 2; ++i) places.emplace_back(platform, places.size());
  }
  return places;
}

class MeshSweep : public testing::TestWithParam<Place> {};

TEST_P(MeshSweep, TwoLayoutsInTurnGiveTheGradientsOfOneRank) {
  const auto& [platform, seed] = GetParam();
  Dice dice(seed);
  const Subject subject(dice);
  const int most_ranks = std::min(platform.most_ranks, platform.is_slow ? 8 : 16);
  const Draw first(dice, subject, most_ranks);
  const Draw second(dice, subject, most_ranks);
  ExpectToResume(platform, subject.texts, {first.ranks(), first.texts()},
                 {second.ranks(), second.texts()});
  for (const Draw* const draw : {&first, &second}) {
    if (HasFailure()) {
      ADD_FAILURE() << draw->ranks() << " ranks: " << absl::StrJoin(draw->texts(), " ");
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Draws, MeshSweep, testing::ValuesIn(Places()), [](const auto& test) {
  return absl::StrCat(std::get<0>(test.param).name, "_", std::get<1>(test.param));
});

TEST(WholeMesh, NoAxisButThatOfTheExpertsWaitsForTheDevice) {
  for (const Platform& platform : Platforms()) {
    if (!platform.forbid_waits || platform.most_ranks < 4) continue;
    platform.Run(4, [&](World& world) {
      Job job =
          TryJob(world, {Parallel("pipeline { degree: 2 } context { degree: 2 } mlp { "
                                  "tensor_degree: 2 } lm_head { tensor_degree: 2 }"),
                         Fsdp("limit_all_gathers: false"),
                         "model { llama { tie_embeddings: true } } data { micro_batch_size: 2 }"})
              .value();
      Gradients(job, 1);  // It uploads the rotary tables.
      platform.forbid_waits(true);
      EXPECT_EQ(ErrorOf([&] {
                  job.Update();
                  std::ignore = job.Backpropagate();
                }),
                "no error");
      platform.forbid_waits(false);
    });
  }
}

TEST(WholeMesh, PipelineFsdpTensorAndExpertsTogether) {
  const Texts subject = {
      Parallel("data { param_dtype: FLOAT64 }"),
      "model { llama { mlp_bias: false tie_embeddings: true dropout: 0.1 moe { experts: 4 } } }"};
  const auto with = [&](const std::string& fields) {
    Texts texts = subject;
    texts.push_back(Parallel("pipeline { degree: 2 } tensor { degree: 2 } " + fields) +
                    "data { micro_batch_size: 1 }");
    return texts;
  };
  const std::vector<Platform> platforms = Platforms();
  const auto fast = std::ranges::find_if(platforms, [](const Platform& platform) {
    return platform.most_ranks >= 16 && !platform.is_slow;
  });
  if (fast == platforms.end()) GTEST_SKIP() << "It takes 16 ranks.";
  ExpectToResume(*fast, subject, {8, with("expert { degree: 2 }")},
                 {16, with("context { degree: 2 } expert { degree: 2 tensor_degree: 2 } lm_head { "
                           "tensor_degree: 4 }")});
}

}  // namespace
}  // namespace tessera
