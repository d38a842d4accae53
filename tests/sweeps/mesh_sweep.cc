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
#include "parallel/agree.h"
#include "tests/support/jobs.h"
#include "tests/support/mesh_draw.h"
#include "tests/support/platform.h"
#include "tests/support/rng.h"
#include "tests/support/soak.h"
#include "trainer/checkpoint/checkpoints.h"
#include "trainer/job/generation.h"

namespace tessera {
namespace {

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
    EXPECT_EQ(
        Checkpoints::Open(world, folder(world), {.one_file = second.first % 3 == 0})
            ->Save(job.State(),
                   {1, {{"position", job.position()}}, {{"reference", job.SavedReference()}}}),
        absl::OkStatus());
    if (world.rank() == 0) ExpectAsOnOneRank(actual, subject, 1);
  });
  platform.Run(second.first, [&](World& world) {
    const std::string path = folder(world);
    const Checkpoint checkpoint = Checkpoint::Find(world.Everyone(), path).value().value();
    InitialState initial{
        .resumes = true, .steps_done = 1, .position = checkpoint.notes().counters.at("position")};
    initial.stored = checkpoint.stored();
    initial.reference_margins = checkpoint.notes().files.at("reference");
    Job job = TryJob(world, second.second, nullptr, initial).value();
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

void ExpectTwoDrawsToAgree(const Platform& platform, const Subject& subject, Rng& rng) {
  const int max_ranks = std::min(platform.max_ranks, platform.is_slow ? 8 : 16);
  const Draw first(rng, subject, max_ranks);
  const Draw second(rng, subject, max_ranks);
  ExpectToResume(platform, subject.texts, {first.ranks(), first.texts()},
                 {second.ranks(), second.texts()});
  for (const Draw* const draw : {&first, &second}) {
    if (testing::Test::HasFailure()) {
      ADD_FAILURE() << draw->ranks() << " ranks: " << absl::StrJoin(draw->texts(), " ");
    }
  }
}

class MeshSweep : public testing::TestWithParam<Place> {};

TEST_P(MeshSweep, TwoLayoutsInTurnGiveTheGradientsOfOneRank) {
  const auto& [platform, seed] = GetParam();
  Rng rng(seed);
  const Subject subject(rng);
  ExpectTwoDrawsToAgree(platform, subject, rng);
}

class FamilySweep : public testing::TestWithParam<size_t> {};

TEST_P(FamilySweep, TwoLayoutsInTurnGiveTheGradientsOfOneRank) {
  Rng rng(GetParam());
  const Subject subject(rng, kDecoderVariants.at(GetParam() % kDecoderVariants.size()));
  ExpectTwoDrawsToAgree(Platforms().front(), subject, rng);
}

// Each family in turn, or now and then any model, with one of the ways to fine-tune it.
class FineTuningSweep : public testing::TestWithParam<size_t> {
 protected:
  static Subject DrawSubject(Rng& rng) {
    const size_t family = GetParam() % (kDecoderVariants.size() + 2);
    return family < kDecoderVariants.size() ? Subject(rng, kDecoderVariants.at(family))
                                            : Subject(rng);
  }
};

TEST_P(FineTuningSweep, TwoLayoutsInTurnGiveTheGradientsOfOneRank) {
  Rng rng(GetParam());
  Subject subject = DrawSubject(rng);
  const std::string lora = "lora { rank: 3 alpha: 2 }";
  const std::string dpo = "loss { dpo { beta: 0.5 } } data { pack: true sequence_length: 71 }";
  Texts ways = {
      lora,
      "lora { rank: 2 modules: '*' } optimizer { groups { pattern: '*norm*' frozen: false } }"};
  if (subject.is_llama) {
    ways.insert(ways.end(),
                {lora + dpo, dpo,
                 "optimizer { groups { pattern: '*s.0.*' frozen: true } groups { pattern: "
                 "'*embed*' frozen: true } }",
                 subject.has_experts ? "lora { rank: 2 modules: ['*.2.w1', '*.w2'] }" : lora});
  }
  subject.texts.insert(subject.texts.end(),
                       {ways[GetParam() % ways.size()], "optimizer { learning_rate: 0.01 }"});
  ExpectTwoDrawsToAgree(Platforms().front(), subject, rng);
}

TEST_P(FineTuningSweep, TheKvCacheOnAnyLayoutGivesTheLogitsOfAWholeForwardOnOneRank) {
  Rng rng(GetParam());
  Subject subject = DrawSubject(rng);
  if (!subject.is_llama || subject.is_fp8) return;  // fp8's scales depend on the other tokens.
  const Draw draw(rng, subject, std::min(Platforms().front().max_ranks, 8));
  const std::vector<int64_t> prompt = {7, 200, 31};
  const auto logits_after = [](Job& job, at::IntArrayRef tokens, KvCache& cache) {
    const at::Tensor fresh = at::tensor(tokens.slice(cache.length)).unsqueeze(0);
    return job.runner().Predict(
        {{.tensors = {{"tokens", fresh}}, .most_samples = 1, .cache = &cache}})[0];
  };
  Platforms().front().Run(draw.ranks(), [&](World& world) {
    Job job = TryJob(world, draw.texts()).value();
    const TokenIds added =
        Continue(job.runner(), world.Everyone(), prompt, {.max_tokens = 5}).value();
    KvCache cache;
    logits_after(job, prompt, cache);
    cache.length = std::ssize(prompt);
    TokenIds tokens = prompt;
    tokens.push_back(added.at(0));
    const at::Tensor cached = logits_after(job, tokens, cache);
    if (world.rank() + 1 < world.size()) return;
    World alone;
    Job whole = TryJob(alone, subject.texts).value();
    tokens = prompt;
    for (const int64_t token : added) {
      KvCache empty;
      const at::Tensor logits = logits_after(whole, tokens, empty);
      EXPECT_EQ(token, logits.argmax().item<int64_t>());
      if (tokens.size() == prompt.size() + 1) EXPECT_TRUE(Near(cached.cpu(), logits, 1e-10));
      tokens.push_back(token);
    }
  });
  if (HasFailure()) ADD_FAILURE() << draw.ranks() << " ranks: " << absl::StrJoin(draw.texts(), " ");
}

// The same models, with a draw of the options for pretraining. Most have Muon.
class RecipeSweep : public FineTuningSweep {
 protected:
  static Subject DrawRecipe(Rng& rng) {
    Subject subject = DrawSubject(rng);
    Texts options = {"optimizer { state_dtype: BFLOAT16 }",
                     "data { batch_ramp { start_size: 2 increment: 1 steps: 3 } }",
                     "optimizer { schedule { warmup_tokens: 50 decay: INVERSE_SQRT } }",
                     "optimizer { skip_spikes { window: 2 deviations: 0.01 } }"};
    if (subject.is_llama) {
      options.insert(options.end(),
                     {"loss { z_loss_weight: 0.1 }", "model { llama { depth_init: BY_LAYER } }",
                      "data { pack: true split: true }"});
    }
    if (subject.has_experts) options.emplace_back("loss { router_z_loss_weight: 0.1 }");
    std::erase_if(options, [&](const std::string&) { return rng.OneIn(2); });
    subject.texts.insert(subject.texts.end(), options.begin(), options.end());
    subject.texts.push_back(
        rng.Any({"", "optimizer { muon {} }", "optimizer { muon {} } lora { rank: 3 }",
                 "optimizer { muon { nesterov: false momentum: 0.5 scale: ORIGINAL } }",
                 R"(optimizer {
              muon { newton_schulz_steps: 3 }
              groups { pattern: '*s.1.*' optimizer: ADAMW }
              groups { pattern: '*' optimizer: MUON }
            })"}));
    subject.texts.emplace_back("optimizer { learning_rate: 0.003 }");
    return subject;
  }
};

TEST_P(RecipeSweep, TwoLayoutsInTurnGiveTheGradientsOfOneRank) {
  Rng rng(GetParam());
  const Subject subject = DrawRecipe(rng);
  const std::vector<Platform> platforms = Platforms();
  const Platform& platform = platforms[GetParam() % platforms.size()];
  ExpectTwoDrawsToAgree(platform.is_slow ? platforms.front() : platform, subject, rng);
}

INSTANTIATE_TEST_SUITE_P(Draws, RecipeSweep, testing::Range<size_t>(0, Soaks() ? 312 : 18));

TEST(WholeMesh, EveryRankSkipsTheSameSpikes) {
  const Texts subject = {Parallel("data { param_dtype: FLOAT64 }"),
                         "optimizer { muon {} skip_spikes { window: 4 deviations: 0.5 } }"};
  const Platform platform = Platforms().front();
  if (platform.max_ranks < 4) GTEST_SKIP() << "It takes 4 ranks.";
  platform.Run(4, [&](World& world) {
    Job job = TryJob(world, {subject[0], subject[1], Parallel("pipeline { degree: 2 }")}).value();
    int spikes = 0;
    for (int step = 1; step <= 8; ++step) {
      spikes += job.Read(job.Backpropagate().value())->is_spike ? 1 : 0;
      job.Update();
    }
    EXPECT_GT(spikes, 0);
    const WholeTensors actual = Gradients(job, 1);
    if (world.rank() == 0) ExpectAsOnOneRank(actual, subject, 9);
  });
}

INSTANTIATE_TEST_SUITE_P(Draws, FineTuningSweep, testing::Range<size_t>(0, Soaks() ? 312 : 18));

INSTANTIATE_TEST_SUITE_P(Draws, FamilySweep,
                         testing::Range<size_t>(0, kDecoderVariants.size() * (Soaks() ? 20 : 2)),
                         [](const auto& test) {
                           return absl::StrCat(
                               kDecoderVariants.at(test.param % kDecoderVariants.size()).name, "_",
                               test.param);
                         });

INSTANTIATE_TEST_SUITE_P(Draws, MeshSweep, testing::ValuesIn(Places()), [](const auto& test) {
  return absl::StrCat(std::get<0>(test.param).name, "_", std::get<1>(test.param));
});

TEST(WholeMesh, NoAxisButThatOfTheExpertsWaitsForTheDevice) {
  constexpr const char* kRecipe =
      "optimizer { muon {} skip_spikes {} state_dtype: BFLOAT16 } loss { z_loss_weight: 0.1 }";
  for (const Platform& platform : Platforms()) {
    if (!platform.forbid_waits || platform.max_ranks < 4) continue;
    for (const char* const recipe : {"", kRecipe})
      platform.Run(4, [&](World& world) {
        Job job =
            TryJob(world, {Parallel("pipeline { degree: 2 } context { degree: 2 } mlp { "
                                    "tensor_degree: 2 } lm_head { tensor_degree: 2 }"),
                           Fsdp("limit_all_gathers: false"), recipe,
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
    return platform.max_ranks >= 16 && !platform.is_slow;
  });
  if (fast == platforms.end()) GTEST_SKIP() << "It takes 16 ranks.";
  ExpectToResume(*fast, subject, {8, with("expert { degree: 2 }")},
                 {16, with("context { degree: 2 } expert { degree: 2 tensor_degree: 2 } lm_head { "
                           "tensor_degree: 4 }")});
}

}  // namespace
}  // namespace tessera
