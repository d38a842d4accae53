// The promise that a layout never changes the result, on a Llama and an Evoformer in which no size
// divides evenly.
#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "parallel/agree.h"
#include "tests/support/platform.h"
#include "tests/support/proteins.h"
#include "tests/support/soak.h"
#include "trainer/checkpoint/checkpoints.h"
#include "trainer/config/merged_config.h"
#include "trainer/data/protein/protein_source.h"
#include "trainer/families/built_ins.h"
#include "trainer/job/comparison.h"
#include "trainer/job/job.h"

namespace tessera {
namespace {

using Quantity = DataParallelEngine::Quantity;

constexpr const char* kLlama = R"pb(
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

constexpr const char* kEvoformer = R"pb(
  model {
    evoformer {
      blocks: 2
      msa_dim: 10
      pair_dim: 7
      single_dim: 3
      msa_heads: 4
      msa_head_dim: 3
      pair_heads: 2
      pair_head_dim: 5
      multiplication_dim: 6
      outer_product_dim: 3
      transition_factor: 3
      distogram_weight: 0.3
    }
  }
  data {
    sequence_length: 7
    global_batch_size: 3
    alignments { sequences: 5 hidden_fraction: 0.4 }
  }
  optimizer { learning_rate: 1e-2 }
  seed: 7
)pb";

struct Case {
  int replicas;
  int shards;
  int tensor;
  bool sequence_parallel = false;

  int axial = 0;  // The degree of an Evoformer, and 0 for a Llama.

  bool is_llama() const { return axial == 0; }
  int ranks() const { return replicas * shards * tensor * std::max(axial, 1); }
  std::string kind() const {
    if (replicas == 1) return "FSDP";
    return shards == 1 ? "DDP" : "HSDP";
  }

  std::string Config() const {
    return absl::StrCat("parallelism { data { name: ", kind(), " num_replicas: ", replicas,
                        " } tensor { degree: ", tensor,
                        " sequence_parallel: ", sequence_parallel ? "true" : "false",
                        " } axial { degree: ", std::max(axial, 1),
                        " } } data { micro_batch_size: 2 }");
  }
};

std::vector<Case> Cases() {
  std::vector<Case> cases = {{1, 1, 1}, {2, 1, 1}, {3, 1, 1}, {8, 1, 1}, {1, 2, 1},
                             {1, 3, 1}, {1, 8, 1}, {2, 2, 1}, {2, 3, 1}, {1, 2, 2, true}};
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
  cases.insert(cases.end(), {{1, 1, 1, false, 1},
                             {1, 1, 1, false, 2},
                             {1, 1, 1, false, 4},
                             {2, 1, 1, false, 2},
                             {1, 2, 1, false, 3},
                             {2, 2, 1, false, 2},
                             {1, 1, 2, false, 2},
                             {1, 1, 2, true, 3},
                             {1, 2, 2, true, 2}});
  return cases;
}

using Place = std::tuple<Platform, Case>;

std::vector<Place> Places(const std::function<bool(const Platform&, const Case&)>& suits) {
  std::vector<Place> places;
  for (const Platform& platform : Platforms()) {
    for (const Case& layout : Cases()) {
      const bool fits = layout.ranks() >= platform.min_ranks_in_sweep &&
                        layout.ranks() <= std::min(platform.max_ranks, platform.max_ranks_in_sweep);
      // An Evoformer makes many more calls.
      const bool is_spared =
          platform.is_slow && !layout.is_llama() &&
          (layout.axial != 2 || layout.replicas > 1 || layout.tensor != layout.shards);
      if (fits && !is_spared && suits(platform, layout)) places.emplace_back(platform, layout);
    }
  }
  return places;
}

std::string NameOf(const testing::TestParamInfo<Place>& test) {
  const auto& [platform, layout] = test.param;
  return absl::StrCat(platform.name, "_", layout.kind(), layout.replicas, "x", layout.shards, "_TP",
                      layout.tensor, layout.sequence_parallel ? "_SP" : "",
                      layout.is_llama() ? "" : absl::StrCat("_Axial", layout.axial));
}

Job MakeJob(World& world, const std::vector<std::string>& texts, const InitialState& initial = {}) {
  MergedConfig config;

  for (const std::string& text : texts) {
    EXPECT_EQ(config.MergeText(text, "a case"), absl::OkStatus());
  }
  Registry registry;
  AddBuiltIns(registry);
  if (config.config().model().has_evoformer()) {
    registry.AddSource<config::Data>([](const config::Data& data, const SourceRequest& request) {
      return MakeProteinSource(ThreeProteins(),
                               {{.sequences = data.alignments().sequences(),
                                 .residues = data.sequence_length(),
                                 .hidden_fraction = data.alignments().hidden_fraction(),
                                 .seed = request.seed}});
    });
  }
  return Job::Create(config.config(), registry, world, Job::Purpose::kTrain, initial).value();
}

// All on the CPU.
struct Trace {
  WholeTensors initial_weights;
  at::Tensor losses;
  at::Tensor norms;
  std::vector<WholeTensors> gradients;  // Of the first 3 steps.
};

Trace Train(World& world, const std::vector<std::string>& texts, int steps) {
  Job job = MakeJob(world, texts);
  Trace trace{CollectWhole(job.engine(), Quantity::kWeights), at::zeros({steps}, at::kDouble),
              at::zeros({steps}, at::kDouble)};
  for (int step = 0; step < steps; ++step) {
    const Job::Result result = job.Read(job.Backpropagate().value()).value();
    trace.losses[step] = result.losses.total;
    trace.norms[step] = result.grad_norm;
    if (step < 3) trace.gradients.push_back(CollectWhole(job.engine(), Quantity::kGradients));
    job.Update();
  }
  // Ranks that differ in one bit would drift apart for good.
  Tensors all = {trace.losses, trace.norms};
  for (const auto& [name, weight] : CollectWhole(job.engine(), Quantity::kWeights)) {
    all.push_back(weight.flatten());
  }
  const at::Tensor first_ranks = at::cat(all);
  world.Everyone().Broadcast(first_ranks, 0);
  EXPECT_TRUE(Equal(at::cat(all), first_ranks));
  return trace;
}

Trace Train(World&& world, const std::vector<std::string>& texts, int steps) {
  return Train(world, texts, steps);
}

// On one rank and a CPU. Only the first rank may ask.
const Trace& Reference(const std::vector<std::string>& texts, int steps) {
  static std::map<std::pair<std::vector<std::string>, int>, Trace> known;
  const auto [place, is_new] = known.try_emplace({texts, steps});
  if (is_new) place->second = Train(World(), texts, steps);
  return place->second;
}

WholeTensors Joined(const WholeTensors& tensors) {
  Tensors parts;
  for (const auto& [name, tensor] : tensors) parts.push_back(tensor.flatten());
  return {{"all gradients", at::cat(parts)}};
}

void ExpectAllNear(const WholeTensors& actual, const WholeTensors& expected, double tolerance) {
  EXPECT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_TRUE(Near(actual.at(name), tensor, tolerance)) << name;
  }
}

class Sweep : public testing::TestWithParam<Place> {
 protected:
  static const Platform& Where() { return std::get<0>(GetParam()); }
  static bool IsLlama() { return std::get<1>(GetParam()).is_llama(); }
  static std::string Model() { return IsLlama() ? kLlama : kEvoformer; }
  static std::string InDtype(const std::string& dtype) {
    return Model() + "parallelism { data { param_dtype: " + dtype + " } }";
  }
  static std::string Layout() { return std::get<1>(GetParam()).Config(); }
  static void OnRanks(const RankBody& body) { Where().Run(std::get<1>(GetParam()).ranks(), body); }
};

// The reference is one rank on a CPU, so a device's own initial weights and dropout masks are held
// too.
TEST_P(Sweep, Float64) {
  OnRanks([](World& world) {
    for (const bool varied : {true, false}) {
      if (!varied && Where().is_slow) continue;
      const std::string variant =
          varied && IsLlama() ? "model { llama { tie_embeddings: true } }" : "";
      // With tied weights too, and for stages with no inputs or no activations.
      const std::string recompute =
          varied == (world.size() % 4 == 0) ? "recompute { stages: '*' }" : "";
      const Trace actual = Train(world, {InDtype("FLOAT64"), variant, recompute, Layout()}, 3);
      if (world.rank() > 0) continue;
      const Trace& expected = Reference({InDtype("FLOAT64"), variant}, 3);
      ExpectAllNear(actual.initial_weights, expected.initial_weights, 0);
      EXPECT_TRUE(Near(actual.losses, expected.losses, 1e-10));
      EXPECT_TRUE(Near(actual.norms, expected.norms, 1e-10));
      for (int step = 0; step < 3; ++step) {
        ExpectAllNear(actual.gradients.at(step), expected.gradients.at(step), 1e-10);
      }
    }
  });
}

TEST_P(Sweep, TheFastPathIsWithinThreeTimesTheErrorOfAten) {
  OnRanks([](World& world) {
    for (const std::string dtype : {"BFLOAT16", "FLOAT32"}) {
      if (dtype == "FLOAT32" && Where().is_slow) continue;
      const Trace fast = Train(world, {InDtype(dtype), Layout()}, 1);
      if (world.rank() > 0) continue;
      const WholeTensors& exact = Reference({InDtype("FLOAT64")}, 1).gradients[0];
      // In so small an Evoformer, one ReLU that rounding flips decides the error of its own layer.
      const auto errors = [&](const Trace& trace) {
        return IsLlama() ? RelativeDifferences(trace.gradients[0], exact)
                         : RelativeDifferences(Joined(trace.gradients[0]), Joined(exact));
      };
      const auto reference = errors(Train(world.Alone(), {InDtype(dtype), "kernels: ATEN"}, 1));
      for (const auto& [name, error] : errors(fast)) {
        EXPECT_LE(error, 3 * reference.at(name)) << name << " in " << dtype;
      }
    }
  });
}

class LlamaSweep : public Sweep {};

TEST_P(LlamaSweep, AStepThatIsNotFiniteChangesNoWeightEvenIfItIsReadLate) {
  OnRanks([](World& world) {
    Job job = MakeJob(world, {Model(), Layout(), "model { llama { init_std: 3e38 layers: 1 } }"});
    const WholeTensors before = CollectWhole(job.engine(), Quantity::kWeights);
    const Job::Step step = job.Backpropagate().value();
    job.Update();
    EXPECT_THAT(job.Read(step).status().message(), testing::HasSubstr("Stopped at step 1"));
    ExpectAllNear(CollectWhole(job.engine(), Quantity::kWeights), before, 0);
  });
}

TEST_P(Sweep, ItsCheckpointResumesOnItselfAndOnOneRank) {
  OnRanks([](World& world) {
    const std::string model = InDtype("FLOAT64");
    const std::string small =
        IsLlama() ? "model { llama { layers: 1 } }" : "model { evoformer { blocks: 1 } }";
    const auto step = [](Job& job) {
      EXPECT_TRUE(job.Backpropagate().ok());
      job.Update();
      return CollectWhole(job.engine(), Quantity::kWeights);
    };
    const bool one_file = std::get<1>(GetParam()).sequence_parallel;
    const std::string folder =
        BroadcastText(world.Everyone(), absl::StrCat(testing::TempDir(), "sweep-", getpid()), 0);
    Checkpoints checkpoints = Checkpoints::Open(world, folder, {.one_file = one_file}).value();
    Job job = MakeJob(world, {model, small, Layout()});
    step(job);
    InitialState initial{.options = {.first_rank_reads = one_file},
                         .resumes = true,
                         .steps_done = 1,
                         .position = job.position()};
    EXPECT_EQ(checkpoints.StartSave(job.State(), {1}), absl::OkStatus());
    const WholeTensors unbroken = step(job);

    initial.stored = checkpoints.Newest().value().value().stored();
    Job again = MakeJob(world, {model, small, Layout()}, initial);
    ExpectAllNear(step(again), unbroken, 1e-10);
    if (world.rank() > 0) return;
    World cpu;
    Job alone = MakeJob(cpu, {model, small}, initial);
    ExpectAllNear(step(alone), unbroken, 1e-10);
    std::filesystem::remove_all(folder);
  });
}

class LongSweep : public Sweep {};

TEST_P(LongSweep, Float32Over20Steps) {
  OnRanks([](World& world) {
    const Trace actual = Train(world, {Model(), Layout()}, 20);
    if (world.rank() > 0) return;
    const Trace& expected = Reference({Model()}, 20);
    ExpectAllNear(actual.initial_weights, expected.initial_weights, 0);
    EXPECT_TRUE(Near(actual.losses, expected.losses, 1e-4));
    EXPECT_LT(actual.losses[-1].item<double>(),
              actual.losses[0].item<double>() - (IsLlama() ? 1 : 0.5));
  });
}

class DeviceSweep : public Sweep {};

TEST_P(DeviceSweep, AStepNeverWaitsForTheDevice) {
  OnRanks([](World& world) {
    Job job = MakeJob(world, {InDtype("BFLOAT16"), Layout(),
                              "parallelism { fsdp { limit_all_gathers: false } }"});
    EXPECT_TRUE(job.Backpropagate().ok());  // It uploads the rotary tables.
    job.Update();
    Where().forbid_waits(true);
    absl::Cleanup allow_waits = [] { Where().forbid_waits(false); };
    const Job::Step step = job.Backpropagate().value();
    job.Update();
    std::move(allow_waits).Invoke();
    EXPECT_GT(job.Read(step).value().grad_norm, 0);
  });
}

bool Always(const Platform&, const Case&) { return true; }
bool IsOfLlama(const Platform&, const Case& layout) { return layout.is_llama(); }
bool IsFast(const Platform& platform, const Case&) {
  return !platform.is_slow && (Soaks() || platform.name != "Checked");
}
bool HasDevice(const Platform& platform, const Case&) { return platform.forbid_waits != nullptr; }

INSTANTIATE_TEST_SUITE_P(Layouts, Sweep, testing::ValuesIn(Places(Always)), NameOf);
INSTANTIATE_TEST_SUITE_P(Layouts, LlamaSweep, testing::ValuesIn(Places(IsOfLlama)), NameOf);
INSTANTIATE_TEST_SUITE_P(Layouts, LongSweep, testing::ValuesIn(Places(IsFast)), NameOf);
INSTANTIATE_TEST_SUITE_P(Layouts, DeviceSweep, testing::ValuesIn(Places(HasDevice)), NameOf);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(DeviceSweep);

}  // namespace
}  // namespace tessera
