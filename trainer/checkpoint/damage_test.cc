// Which checkpoints are kept, and what becomes of damaged ones.
#include <ATen/ATen.h>

#include <set>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "trainer/checkpoint/checkpoints.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

class DamageTest : public InTempFolder {
 protected:
  // On two ranks, after looking for the newest, as a run does.
  static void Save(const std::vector<int64_t>& steps, const CheckpointOptions& options = {}) {
    RunOnRanks(2, [&](World& world) {
      Checkpoints checkpoints = Checkpoints::Open(world, "run", options).value();
      EXPECT_THAT(checkpoints.Newest(), IsOk());
      for (const int64_t step : steps) {
        const Shard shard{"w", Region::Whole({2}).Slice({world.rank(), world.rank() + 1}),
                          Values({static_cast<double>(step)})};
        EXPECT_THAT(checkpoints.StartSave({shard}, {step, {}, {{"config", "text"}}}), IsOk());
      }
      EXPECT_THAT(checkpoints.Wait(), IsOk());
    });
  }

  static std::set<std::string> Folders() {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator("run")) {
      if (entry.is_directory()) names.insert(entry.path().filename());
    }
    return names;
  }

  static void ExpectStep2AfterDamageTo(const Group& group, const fs::path& file) {
    const Checkpoint found = Checkpoint::Find(group, "run").value().value();
    ASSERT_EQ(found.notes().step, 2) << file;
    ASSERT_EQ(found.passed_over().size(), 1);
    EXPECT_THAT(found.passed_over()[0].damage, testing::HasSubstr(file));
  }

  // As a writer would that means it.
  static void RewriteManifest(const std::string& from, const std::string& to) {
    std::string text = absl::StrReplaceAll(Read("run/step-4/manifest.json"), {{from, to}});
    text.resize(text.rfind(",\"crc32c\""));
    Write("run/step-4/manifest.json",
          absl::StrFormat("%s,\"crc32c\":\"%08x\"}\n", text,
                          static_cast<uint32_t>(absl::ComputeCrc32c(text))));
  }
};

TEST_F(DamageTest, EveryFlippedByteOfEveryFileIsFoundOnAllRanks) {
  for (const bool one_file : {false, true}) {
    fs::remove_all("run");
    Save({2, 4}, {.one_file = one_file});
    const std::set<fs::path> files(fs::directory_iterator("run/step-4"), {});
    EXPECT_EQ(files.size(), one_file ? 3 : 4);
    RunOnRanks(3, kUnchecked, [&](World& world) {
      const Group everyone = world.Everyone();
      const auto on_first = [&](const std::function<void()>& change) {
        everyone.Barrier();
        if (world.rank() == 0) change();
        everyone.Barrier();
      };
      for (const fs::path& file : files) {
        const std::string good = Read(file);
        std::vector<std::string> bad = {"", good.substr(0, good.size() - 1), good + " "};
        for (size_t i = 0; i < good.size(); ++i) {
          bad.emplace_back(good)[i] ^= static_cast<char>(1 << i % 8);
        }
        for (const std::string& bytes : bad) {
          on_first([&] { Write(file, bytes); });
          ExpectStep2AfterDamageTo(everyone, file);
        }
        on_first([&] { fs::remove(file); });
        ExpectStep2AfterDamageTo(everyone, file);
        on_first([&] { Write(file, good); });
      }
      EXPECT_EQ(Checkpoint::Find(everyone, "run")->value().notes().step, 4);
    });
  }
}

TEST_F(DamageTest, ADamagedCheckpointIsSetAsideAndNeverCountsAsKept) {
  Save({2, 4});
  Write("run/step-4/rank-00001.safetensors", "spoilt");
  Save({3, 4}, {.keep_last = 2});
  EXPECT_THAT(Folders(), ElementsAre("step-3", "step-4", "step-4.damaged-1"));
  EXPECT_EQ(Read("run/step-4.damaged-1/rank-00001.safetensors"), "spoilt");
  fs::remove_all("run/step-3");
  fs::remove_all("run/step-4");
  EXPECT_THAT(Checkpoint::Find({}, "run"), IsBadInput("only checkpoints that were found damaged"));
}

TEST_F(DamageTest, IfAllAreDamagedItStopsAndReplacesNothing) {
  Save({2, 4});
  fs::remove("run/step-2/manifest.json");
  Write("run/step-4/note-config", "test");
  World world;
  Checkpoints checkpoints = Checkpoints::Open(world, "run").value();
  EXPECT_THAT(checkpoints.Newest(),
              testing::AllOf(IsBadInput("Every checkpoint in run is damaged"),
                             IsBadInput("step-2/manifest.json"), IsBadInput("step-4/note-config")));
  EXPECT_THAT(checkpoints.Save({}, {2}), IsBadInput("exists already"));
  EXPECT_THAT(Folders(), ElementsAre("step-2", "step-4"));
}

TEST_F(DamageTest, ALaterFormatIsNotPassedOverAndAForgedManifestIs) {
  Save({2, 4});
  RewriteManifest("\"version\":1", "\"version\":2");
  EXPECT_THAT(Checkpoint::Find({}, "run"), IsBadInput("has format version 2"));
  RewriteManifest("\"version\":2", "\"version\":1");
  const std::string good = Read("run/step-4/manifest.json");
  for (const auto& [from, to] : {std::pair{"\"elements\":[1,2]", "\"elements\":[0,1]"},
                                 {"\"shape\":[2]", "\"shape\":[1e30]"},
                                 {"\"box\":[[0,2]]", "\"box\":[]"},
                                 {"\"offset\":", "\"offset\":9"},
                                 {"rank-00001", "../rank-00001"},
                                 {"\"step\":4", "\"step\":4.5"},
                                 {"\"step\":4", "\"step\":1e30"},
                                 {"\"step\":4", "\"step\":[]"}}) {
    RewriteManifest(from, to);
    ExpectStep2AfterDamageTo({}, "run/step-4/manifest.json makes no sense");
    Write("run/step-4/manifest.json", good);
  }
}

TEST_F(DamageTest, KeepsTheLastFewTheMultiplesAndWhatIsNotItsOwn) {
  Save({1});
  fs::copy("run/step-1", "run/best");
  fs::create_directories("run/exported");
  Write("run/exported/model.safetensors", "");
  fs::create_directories("run/step-2.partial");
  Write("run/step-2.partial/rank-00000.safetensors", "half");
  Save({2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, {.keep_last = 2, .keep_every_steps = 4});
  EXPECT_THAT(Folders(), ElementsAre("best", "exported", "step-10", "step-11", "step-4", "step-8"));
  EXPECT_EQ(Checkpoint::Find({}, "run", false, 8)->value().notes().step, 8);
  EXPECT_THAT(Checkpoint::Find({}, "run", false, 9),
              IsBadInput("It has those of 1, 4, 8, 10, 11."));
  EXPECT_FALSE(Checkpoint::Find({}, "nowhere")->has_value());
}

TEST_F(DamageTest, OneThatIsMarkedInAnyUsualWayIsKept) {
  Save({1, 2, 3, 4, 5, 6, 7});
  fs::create_directory_symlink("step-1", "run/best");
  fs::create_directory("best");
  fs::create_directory_symlink("../run/step-2", "best/model");
  Write("run/step-3/KEEP", "");
  Write("run/step-4-best.txt", "");
  fs::permissions("run/step-5", fs::perms::owner_write, fs::perm_options::remove);
  fs::rename("run/step-6", "run/step-6-good");
  Save({8}, {.keep_last = 1});
  EXPECT_THAT(Folders(), ElementsAre("best", "step-1", "step-2", "step-3", "step-4", "step-5",
                                     "step-6-good", "step-8"));
  fs::permissions("run/step-5", fs::perms::owner_write, fs::perm_options::add);
}

TEST_F(DamageTest, TwoTimedOnesAreKeptBesideTheRequestedAndNoneGoesBeforeANewerIsGood) {
  World world;
  Checkpoints checkpoints =
      Checkpoints::Open(world, "run", {.keep_last = 1, .needs_confirmation = true}).value();
  const Shards state = {Shard::Whole("w", Values({1}))};
  for (const int64_t step : {1, 2, 3, 4, 5}) {
    ASSERT_THAT(
        checkpoints.Save(state, {step}, "", step == 1 ? SaveKind::kRequested : SaveKind::kTimed),
        IsOk());
  }
  ASSERT_THAT(checkpoints.Save(state, {6}), IsOk());
  checkpoints.Confirm(5);
  ASSERT_THAT(checkpoints.Newest(), IsOk());
  EXPECT_THAT(Folders(), ElementsAre("step-1", "step-4", "step-5", "step-6"));
  ASSERT_THAT(checkpoints.SetAsideDiverged("step-6"), IsOk());
  EXPECT_EQ(checkpoints.Newest()->value().notes().step, 5);
}

TEST_F(DamageTest, ASaveUnderWayIsCompletedOrItsLossIsReported) {
  const auto save_and_leave = [](int64_t step) {
    World world;
    testing::internal::CaptureStderr();
    EXPECT_THAT(Checkpoints::Open(world, "run")
                    ->StartSave({Shard::Whole("w", Values({1}))}, {step}, "same"),
                IsOk());
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(save_and_leave(1), "");
  EXPECT_THAT(Folders(), ElementsAre("same"));
  EXPECT_THAT(save_and_leave(2), testing::HasSubstr("The checkpoint of step 2 was not saved"));
}

TEST_F(DamageTest, OneThatIsBeingReadIsPrunedOnlyAfterwards) {
  Save({1});
  {
    const Checkpoint read = Checkpoint::Find({}, "run").value().value();
    Save({2, 3}, {.keep_last = 1});
    EXPECT_THAT(Folders(), ElementsAre("step-1", "step-3"));
  }
  Save({4}, {.keep_last = 1});
  EXPECT_THAT(Folders(), ElementsAre("step-4"));
}

TEST_F(DamageTest, AFileThatCannotBeReadIsNoReasonToGoBack) {
  Save({2, 4});
  for (const fs::path file : {"run/step-4/rank-00001.safetensors", "run/step-4/manifest.json"}) {
    fs::remove(file);
    fs::create_symlink(file.filename(), file);  // A loop, which stops even root.
    EXPECT_THAT(Checkpoint::Find({}, "run"), IsBadInput("move run/step-4 away"));
  }
  // This one opens, and then gives EIO.
  fs::remove("run/step-4/manifest.json");
  fs::create_symlink("/proc/self/mem", "run/step-4/manifest.json");
  EXPECT_THAT(Checkpoint::Find({}, "run"), IsBadInput("move run/step-4 away"));
}

TEST_F(DamageTest, TheUserMayClearADamagedOneAway) {
  Save({2, 4});
  Write("run/step-4/note-config", "");
  World world;
  Checkpoints checkpoints = Checkpoints::Open(world, "run").value();
  EXPECT_EQ(checkpoints.Newest().value().value().notes().step, 2);
  fs::remove_all("run/step-4");
  EXPECT_THAT(checkpoints.Save({Shard::Whole("w", Values({1}))}, {4}), IsOk());
}

TEST_F(DamageTest, AFolderServesOneRunAtATime) {
  World world;
  {
    const Checkpoints first = Checkpoints::Open(world, "run").value();
    EXPECT_THAT(Checkpoints::Open(world, "run"), IsBadInput("Another run is using run"));
  }
  EXPECT_THAT(Checkpoints::Open(world, "run"), IsOk());
}

}  // namespace
}  // namespace tessera
