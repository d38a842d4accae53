// Saving and loading states that are cut up in different ways.
#include "trainer/checkpoint/checkpoints.h"

#include <ATen/ATen.h>

#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Ranks as replicas x shards x tensor.
struct Cut {
  int replicas, shards, tensor;

  int ranks() const { return replicas * shards * tensor; }
};

// By name, each with the dim that the tensor group splits, or -1.
std::map<std::string, std::pair<at::Tensor, int>> Wholes() {
  return {{"rows", {Distinct({5, 3}), 0}},
          {"one row", {Distinct({1, 1}, 1).to(at::kFloat), 0}},
          {"columns", {Distinct({3, 7, 2}, 2).to(at::kBFloat16), 1}},
          {"large", {at::arange(1031 * 2053, at::kFloat).view({1031, 2053}), 1}},
          {"count", {at::scalar_tensor(7, at::kLong), -1}},
          {"flags", {Distinct({3}).gt(0), -1}},
          {"empty", {at::zeros({0, 2}), 0}}};
}

Shards StateOf(World& world, Cut cut, bool blank = false) {
  const Mesh mesh =
      Mesh::Create({{"replica", cut.replicas}, {"shard", cut.shards}, {"tensor", cut.tensor}})
          .value();
  const Group tensor = world.GroupAlong(mesh, {"tensor"});
  const Group shard = world.GroupAlong(mesh, {"shard"});
  Shards state;
  for (const auto& [name, entry] : Wholes()) {
    const auto& [whole, dim] = entry;
    const Sharding sharding(whole.sizes().vec(), tensor,
                            dim < 0 ? Placement::Replicated() : Placement::Split(dim));
    const at::Tensor values = shard.LocalSlice(sharding.LocalPart(whole).reshape(-1), 0).clone();
    state.push_back({name,
                     {sharding.LocalBox(), shard.LocalRange(sharding.LocalBox().Numel())},
                     blank ? values.zero_() : values});
  }
  return state;
}

void ExpectEqual(const Shards& actual, const Shards& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(Equal(actual[i].values, expected[i].values)) << expected[i].name;
  }
}

std::pair<size_t, int> BytesAndFilesIn(const fs::path& checkpoint) {
  size_t bytes = 0;
  int files = 0;
  for (const auto& entry : fs::directory_iterator(checkpoint)) {
    if (entry.path().extension() != ".safetensors") continue;
    ++files;
    const StoredTensors stored = OpenSafetensors(entry).value();
    for (const auto& [name, tensor] : stored.tensors) {
      bytes += SafetensorsEntry{name, tensor.dtype, tensor.shape}.bytes();
    }
  }
  return {bytes, files};
}

class CheckpointsTest : public InTempFolder {};

TEST_F(CheckpointsTest, AnyLayoutLoadsAnyOthersAndEachByteIsWrittenOnce) {
  const std::vector<Cut> cuts = {{1, 1, 1}, {1, 4, 1}, {3, 1, 1}, {1, 1, 3}, {2, 2, 2}};
  size_t bytes = 0;
  for (const auto& [name, entry] : Wholes()) bytes += entry.first.nbytes();
  std::vector<std::string> saved;
  for (const Cut cut : cuts) {
    for (const bool one_file : {false, true}) {
      const std::string folder = saved.emplace_back(std::to_string(saved.size()));
      RunOnRanks(cut.ranks(), [&](World& world) {
        Checkpoints checkpoints = Checkpoints::Open(world, folder, {.one_file = one_file}).value();
        const Shards state = StateOf(world, cut);
        EXPECT_THAT(
            checkpoints.StartSave(
                state, {3, {{"cursor", 12}}, {{"a.bin", std::string("\0\xFF", 2)}, {"empty", ""}}}),
            IsOk());
        for (const Shard& shard : state) shard.values.zero_();  // Training goes on.
        EXPECT_THAT(checkpoints.Wait(), IsOk());
      });
      const auto [written, files] = BytesAndFilesIn(folder + "/step-3");
      EXPECT_EQ(written, bytes);
      EXPECT_EQ(files > 1, !one_file && cut.ranks() > 1);
    }
  }
  for (const Cut cut : cuts) {
    RunOnRanks(cut.ranks(), kUnchecked, [&](World& world) {
      for (size_t i = 0; i < saved.size(); ++i) {
        const bool first_rank_reads = i % 3 == 1;
        // The others would find nothing there.
        const fs::path folder = first_rank_reads && world.rank() > 0 ? "elsewhere" : saved[i];
        const Checkpoint checkpoint =
            Checkpoint::Find(world.Everyone(), folder, first_rank_reads).value().value();
        const Shards state = StateOf(world, cut, /*blank=*/true);
        EXPECT_THAT(checkpoint.Load(state), IsOk());
        ExpectEqual(state, StateOf(world, cut));
        EXPECT_EQ(checkpoint.notes().counters.at("cursor"), 12);
        EXPECT_THAT(checkpoint.notes().files,
                    testing::ElementsAre(std::pair("a.bin", std::string("\0\xFF", 2)),
                                         std::pair("empty", "")));
      }
    });
  }
}

TEST_F(CheckpointsTest, OneFileHoldsWholeTensorsAndNeedsNoSharedFileSystem) {
  RunOnRanks(4, {.backend = BackendKind::kGloo, .timeout = kTestTimeout}, [](World& world) {
    const std::string folder = world.rank() == 0 ? "run" : "another-host";
    EXPECT_THAT(
        Checkpoints::Open(world, folder, {.one_file = true})->Save(StateOf(world, {1, 2, 2}), {1}),
        IsOk());
    EXPECT_THAT(Checkpoints::Open(world, folder)->Prepare(StateOf(world, {1, 2, 2})).message(),
                testing::HasSubstr("must save to one file"));
  });
  EXPECT_FALSE(fs::exists("run/step-2"));
  const StoredTensors stored = OpenSafetensors("run/step-1/state.safetensors").value();
  for (const auto& [name, entry] : Wholes()) {
    EXPECT_TRUE(Equal(stored.Read(name, Region::Whole(entry.first.sizes().vec())).value(),
                      entry.first.reshape(-1)));
  }
}

TEST_F(CheckpointsTest, TwoFoldersSaveAtOnce) {
  RunOnRanks(2, [](World& world) {
    Checkpoints latest = Checkpoints::Open(world, "latest").value();
    Checkpoints best = Checkpoints::Open(world, "best", {.one_file = true}).value();
    const Shards state = StateOf(world, {1, 2, 1});
    EXPECT_THAT(latest.StartSave(state, {1}), IsOk());
    EXPECT_THAT(best.Save(state, {1}), IsOk());
    EXPECT_THAT(latest.Wait(), IsOk());
  });
}

TEST_F(CheckpointsTest, AFusedWeightOfSeveralRangesIsNotScrambled) {
  RunOnRanks(2, [](World& world) {
    Shards state;
    for (const int64_t row : {world.rank(), world.rank() + 2}) {
      state.push_back(
          {"gate_up", {{{4}, {{row, row + 1}}}, {0, 1}}, Values({static_cast<double>(row) + 1})});
    }
    for (const bool one_file : {false, true}) {
      EXPECT_THAT(
          Checkpoints::Open(world, "run", {.one_file = one_file})->Save(state, {one_file ? 1 : 2}),
          IsOk());
    }
  });
  for (const char* const folder : {"run/step-1", "run/step-2"}) {
    const at::Tensor strided = at::zeros({4, 2}, at::kDouble).select(1, 0);
    EXPECT_THAT(Checkpoint::Open({}, folder)->Load({Shard::Whole("gate_up", strided)}), IsOk());
    EXPECT_TRUE(Equal(strided, Values({1, 2, 3, 4})));
  }
}

TEST_F(CheckpointsTest, AStateThatDoesNotFitIsNamedAndLeftAlone) {
  World world;
  const at::Tensor ones = at::ones({2});
  ASSERT_THAT(Checkpoints::Open(world, "run")
                  ->Save({Shard::Whole("a", ones), Shard::Whole("b", ones), Shard::Whole("c", ones),
                          Shard::Whole("d", ones)},
                         {1}),
              IsOk());
  const at::Tensor target = at::zeros({2});
  EXPECT_THAT(Checkpoint::Open({}, "run/step-1")
                  ->Load({Shard::Whole("a", target), Shard::Whole("b", at::zeros({1, 2})),
                          Shard::Whole("c", at::zeros({2}, at::kLong)), Shard::Whole("e", target)}),
              IsBadInput("Missing:\n  e\nExtra:\n  d\nMisshapen:\n  b is [2], and should be [1, "
                         "2]\n  c is of type Float, and should be Long"));
  EXPECT_TRUE(Equal(target, at::zeros({2})));
  EXPECT_THAT(
      Checkpoints::Open(world, "run")->Save({{"a", Region::Whole({3}).Slice({0, 2}), ones}}, {2}),
      IsBadInput("do not make up a"));
}

TEST_F(CheckpointsTest, RulesRenameSkipAndCast) {
  World world;
  const Shards state = {Shard::Whole("old.0.w", Values({1.001})),
                        Shard::Whole("old.1.w", Values({2.001})),
                        Shard::Whole("junk", Values({3}))};
  const auto save = [&](const TensorRules& rules) {
    return Checkpoints::Open(world, "run", {.rules = rules})->Save(state, {1});
  };
  EXPECT_THAT(save({{.pattern = "odl.*", .skip = true}}),
              IsBadInput("\"odl.*\" applies to no tensor"));
  EXPECT_THAT(save({{.pattern = "old.*"}}), IsBadInput("must either skip, or rename or cast"));
  EXPECT_THAT(save({{"old.*", "*.*"}}), IsBadInput("more * in its new name"));
  EXPECT_THAT(save({{"old.*", "new"}}), IsBadInput("Two tensors would be saved as new"));
  ASSERT_THAT(save({{.pattern = "old.1.w", .cast = at::kBFloat16},
                    {"old.*.*", "new.*/*"},
                    {.pattern = "*", .skip = true}}),
              IsOk());

  const Checkpoint checkpoint = Checkpoint::Open({}, "run/step-1").value();
  EXPECT_THAT(checkpoint.stored().tensors,
              testing::ElementsAre(testing::Key("new.0/w"), testing::Key("old.1.w")));
  const at::Tensor loaded = Values({0, 0, 9});
  const Shards wanted = {Shard::Whole("w0", loaded.narrow(0, 0, 1)),
                         Shard::Whole("old.1.w", loaded.narrow(0, 1, 1)),
                         Shard::Whole("junk", loaded.narrow(0, 2, 1))};
  EXPECT_THAT(checkpoint.Load(wanted, {{"new.*/w", "w*"}, {.pattern = "junk", .skip = true}}),
              IsOk());
  EXPECT_TRUE(Equal(loaded, Values({1.001, 2, 9})));
  EXPECT_THAT(checkpoint.Load(wanted, {{"new.*/w", "w*", false, at::kBFloat16},
                                       {.pattern = "junk", .skip = true}}),
              IsOk());
  EXPECT_TRUE(Equal(loaded, Values({1, 2, 9})));
}

}  // namespace
}  // namespace tessera
