#include "trainer/checkpoint/model_folder.h"

#include <ATen/ATen.h>

#include <set>

#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using Weights = std::map<std::string, at::Tensor>;
using testing::ElementsAre;

class FolderTest : public InTempFolder {
 protected:
  static StoredTensors Store(const Weights& weights) {
    std::vector<SafetensorsEntry> entries;
    std::string bytes;
    for (const auto& [name, values] : weights) {
      entries.push_back({name, values.scalar_type(), values.sizes().vec()});
      bytes += BytesOf(values);
    }
    Write("in.safetensors", SafetensorsHeader(entries) + bytes);
    return OpenSafetensors("in.safetensors").value();
  }

  static std::set<std::string> NamesIn(const fs::path& folder) {
    std::set<std::string> names;
    for (const fs::path& path : fs::directory_iterator(folder)) names.insert(path.filename());
    return names;
  }
};

TEST_F(FolderTest, LargeWeightsGoIntoSeveralFilesWithAnIndex) {
  const Weights weights = {{"a", Distinct({3, 2}, 1)},
                           {"b", Distinct({4}, 2)},
                           {"c", Distinct({30}, 3)},
                           {"d", Distinct({1}, 4)}};
  ASSERT_THAT(WriteModelFolder("out", Store(weights), at::kFloat, {{kModelConfig, "{}"}},
                               /*max_file_bytes=*/40),
              IsOk());
  EXPECT_THAT(NamesIn("out"),
              ElementsAre("config.json", "model-00001-of-00003.safetensors",
                          "model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors",
                          "model.safetensors.index.json"));
  const StoredTensors stored = OpenSafetensors("out").value();
  for (const auto& [name, values] : weights) {
    EXPECT_TRUE(Equal(stored.Read(name, Region::Whole(values.sizes().vec())).value(),
                      values.flatten().to(at::kFloat)));
  }
}

TEST_F(FolderTest, AWeightThatOverflowsTheDtypeLeavesNothingBehind) {
  const StoredTensors stored = Store({{"a", Values({1})}, {"b", Values({1e5})}});
  fs::create_directory("empty");
  for (const char* const folder : {"new", "empty"}) {
    EXPECT_THAT(
        WriteModelFolder(folder, stored, at::kHalf, {{kModelConfig, "{}"}}, /*max_file_bytes=*/2),
        IsBadInput("b has values that are not finite"));
  }
  EXPECT_FALSE(fs::exists("new"));
  EXPECT_TRUE(fs::is_empty("empty"));
}

}  // namespace
}  // namespace tessera
