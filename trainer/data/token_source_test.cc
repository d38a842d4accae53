#include "trainer/data/token_source.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "tests/ranks.h"
#include "trainer/data/shuffle.h"

namespace tessera {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class TokenSourceTest : public testing::Test {
 protected:
  TokenSourceTest() {
    std::filesystem::create_directories(folder_);
    std::filesystem::current_path(folder_);
  }

  static void Write(const std::string& name, const std::string& text) {
    std::ofstream(name) << text;
  }

  static absl::StatusOr<std::unique_ptr<BatchSource>> Open(const std::vector<std::string>& patterns,
                                                           const TokenSourceOptions& options) {
    const absl::StatusOr<std::vector<TokenFile>> files = OpenTokenFiles(patterns);
    return files.ok() ? MakeTokenSource(*files, options) : files.status();
  }

  static std::vector<std::string> Rows(const at::Tensor& tokens) {
    std::vector<std::string> rows;
    for (const at::Tensor& row : tokens.to(at::kByte).unbind()) {
      rows.emplace_back(static_cast<const char*>(row.data_ptr()), row.numel());
    }
    return rows;
  }

 private:
  std::string folder_ =
      testing::TempDir() + testing::UnitTest::GetInstance()->current_test_info()->name();
};

TEST_F(TokenSourceTest, SamplesOverlapByOneStayInTheirFileAndStartOver) {
  Write("b.txt", "0123");
  Write("a.txt", "abcdefghi");
  Write("ab.txt", "");
  const auto source = Open({"*.txt"}, {.sequence_length = 3}).value();
  EXPECT_EQ(source->size(), 3);
  EXPECT_EQ(source->Describe(), "3 files (1 too short for a sample)");
  EXPECT_THAT(Rows(source->Read({0, 4})["tokens"]), ElementsAre("abc", "def", "012", "abc"));
  EXPECT_THAT(Rows(source->Read({0, 4})["targets"]), ElementsAre("bcd", "efg", "123", "bcd"));
  EXPECT_THAT(source->Read({2, 2})["targets"].sizes(), ElementsAre(0, 3));
}

TEST_F(TokenSourceTest, EveryByteIsATokenAndAnyNameWillDo) {
  Write("caf\xC3\xA9 [1].TXT", std::string("\xFF\0\r\n", 4));
  const auto source =
      Open({"caf\xC3\xA9 [1].TXT"}, {.sequence_length = 3, .vocab_size = 256}).value();
  EXPECT_TRUE(Near(source->Read({0, 1})["tokens"][0], Values({255, 0, 13})));
}

TEST_F(TokenSourceTest, AShuffledPositionDoesNotDependOnHowItIsRead) {
  Write("a.txt", "abcdefghijk");
  const auto source = Open({"a.txt"}, {.shuffle_seed = 3}).value();
  const at::Tensor all = source->Read({0, 20})["tokens"];
  EXPECT_TRUE(Equal(source->Read({7, 13})["tokens"], all.slice(0, 7, 13)));
  EXPECT_FALSE(Equal(all.slice(0, 0, 10), all.slice(0, 10, 20)));
  EXPECT_THAT(Rows(std::get<0>(all.view({2, 10}).sort())), testing::Each("abcdefghij"));
}

TEST_F(TokenSourceTest, BadInputIsNamed) {
  Write("a.txt", "abz");
  Write("a.npy", "abz");
  std::filesystem::create_directory("corpus");
  const auto error = [](const std::string& pattern, const TokenSourceOptions& options = {}) {
    const absl::Status status = Open({pattern}, options).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status));
    return std::string(status.message());
  };
  EXPECT_THAT(error("b*.txt"), HasSubstr("No file matches \"b*.txt\""));
  EXPECT_THAT(error("**/*.txt"), HasSubstr("does not descend"));
  EXPECT_THAT(error("corpus"), HasSubstr("corpus/*.txt"));
  EXPECT_THAT(error("a.npy"), HasSubstr("a.npy is not a .txt file"));
  EXPECT_THAT(error("a.txt", {.sequence_length = 3}),
              HasSubstr("a.txt has 3 tokens, but a sample takes 4"));
  EXPECT_THAT(error("a.txt", {.vocab_size = 'z'}),
              HasSubstr("a.txt has the token 122 at offset 2"));
}

TEST(ShuffleTest, EachEpochIsAPermutation) {
  for (const int64_t size : {1, 2, 3, 255, 256, 257, 1025}) {
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(ShuffledSample(3 * size + i, size, 7));
    EXPECT_EQ(std::ssize(seen), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

TEST(ShuffleTest, AllOrdersAreAboutAsLikely) {
  std::map<std::vector<int64_t>, int> counts;
  for (uint64_t seed = 0; seed < 24'000; ++seed) {
    ++counts[{ShuffledSample(0, 4, seed), ShuffledSample(1, 4, seed), ShuffledSample(2, 4, seed)}];
  }
  EXPECT_EQ(counts.size(), 24);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 130);  // 4 deviations.
}

}  // namespace
}  // namespace tessera
