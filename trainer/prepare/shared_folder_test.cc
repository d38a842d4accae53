#include "trainer/prepare/shared_folder.h"

#include <filesystem>
#include <string>

#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"

namespace tessera {
namespace {

using SharedFolderTest = InTempFolder;

TEST_F(SharedFolderTest, OnlyHostsThatDoNotSeeTheFolderGetACopyAndOnlyOnce) {
  std::filesystem::create_directory("seen");
  const std::string large(20'000'000, 'x');
  Write("seen/large", large + "end");
  Write("seen/empty", "");
  const auto host_of = [](int rank) {
    Host host = Host::OfThisProcess();
    host.id = std::to_string(rank / 2);
    return host;
  };
  RunOnRanks(
      6, kUnchecked,
      [&](World& world) {
        // The last host stands for one on which the path leads nowhere.
        const bool sees = world.rank() < 4;
        const auto share = [&] {
          return ShareFolder(world, sees ? "seen" : "unseen", "cache").value();
        };
        const std::filesystem::path folder = share();
        EXPECT_EQ(folder == "seen", sees);
        EXPECT_TRUE(Read(folder / "large") == large + "end");
        EXPECT_TRUE(std::filesystem::exists(folder / "empty"));
        const auto written = std::filesystem::last_write_time(folder / "large");
        EXPECT_EQ(std::filesystem::last_write_time(share() / "large"), written);
      },
      host_of);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator("cache/received"), {}), 1);
}

}  // namespace
}  // namespace tessera
