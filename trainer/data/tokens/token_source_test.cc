#include "trainer/data/tokens/token_source.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "trainer/data/cached_index.h"
#include "trainer/data/mixture.h"
#include "trainer/data/shuffle.h"
#include "trainer/data/tokens/open_files.h"

namespace tessera {
namespace {

using testing::ElementsAre;

class TokenSourceTest : public InTempFolder {
 protected:
  static absl::StatusOr<std::unique_ptr<BatchSource>> Open(const std::vector<std::string>& patterns,
                                                           const TokenSourceOptions& options,
                                                           const TokenFileOptions& format = {}) {
    const absl::StatusOr<std::vector<TokenFile>> files = OpenTokenFiles(patterns, format);
    return files.ok() ? MakeTokenSource(*files, options) : files.status();
  }

  static std::vector<std::string> Rows(const at::Tensor& tokens) {
    std::vector<std::string> rows;
    for (const at::Tensor& row : tokens.to(at::kByte).unbind()) {
      rows.emplace_back(static_cast<const char*>(row.data_ptr()), row.numel());
    }
    return rows;
  }

  // Its examples are the words of `text`, and its capitals are masked.
  static TokenFile Words(const std::string& text) {
    std::string letters;
    std::string mask;
    std::vector<int64_t> starts = {0};
    for (const char letter : text + " ") {
      if (letter == ' ') {
        starts.push_back(std::ssize(letters));
      } else {
        letters += letter;
        mask += letter < 'a' ? '\0' : '\1';
      }
    }
    return {TokenArray(DataFile::InMemory("words", letters), 0, starts.back(), {}), "",
            TokenArray(DataFile::InMemory("mask", mask), 0, starts.back(), {}),
            TokenFile::Examples{
                DataFile::InMemory("starts", ""), std::ssize(starts) - 1, [starts](Range range) {
                  return std::vector(starts.begin() + range.begin, starts.begin() + range.end);
                }}};
  }

  static std::vector<std::string> Targets(const Batch& batch) {
    return Rows(batch.at("targets").masked_fill(batch.at("targets").lt(0), '-'));
  }
};

TEST_F(TokenSourceTest, SamplesOverlapByOneStayInTheirFileAndStartOver) {
  Write("b.txt", "0123");
  Write("a.txt", "abcdefghi");
  Write("ab.txt", "");
  const auto source = Open({"*.txt"}, {.sequence_length = 3}).value();
  EXPECT_EQ(source->size(), 3);
  EXPECT_EQ(source->Describe(), "3 files (1 too short for a sample)");
  EXPECT_THAT(Rows(source->Read({0, 4})->at("tokens")), ElementsAre("abc", "def", "012", "abc"));
  EXPECT_THAT(Rows(source->Read({0, 4})->at("targets")), ElementsAre("bcd", "efg", "123", "bcd"));
  EXPECT_THAT(source->Read({2, 2})->at("targets").sizes(), ElementsAre(0, 3));
}

TEST_F(TokenSourceTest, EveryByteIsATokenAndAnyNameWillDo) {
  Write("caf\xC3\xA9 [1].TXT", std::string("\xFF\0\r\n", 4));
  const auto source =
      Open({"caf\xC3\xA9 [1].TXT"}, {.sequence_length = 3, .vocab_size = 256}).value();
  EXPECT_TRUE(Near(source->Read({0, 1})->at("tokens")[0], Values({255, 0, 13})));
}

TEST_F(TokenSourceTest, AShuffledPositionDoesNotDependOnHowItIsRead) {
  Write("a.txt", "abcdefghijk");
  const auto source = Open({"a.txt"}, {.shuffle_seed = 3}).value();
  const at::Tensor all = source->Read({0, 20})->at("tokens");
  EXPECT_TRUE(Equal(source->Read({7, 13})->at("tokens"), all.slice(0, 7, 13)));
  EXPECT_FALSE(Equal(all.slice(0, 0, 10), all.slice(0, 10, 20)));
  EXPECT_THAT(Rows(std::get<0>(all.view({2, 10}).sort())), testing::Each("abcdefghij"));
}

TEST_F(TokenSourceTest, BadInputIsNamed) {
  Write("a.txt", "abz");
  EXPECT_THAT(Open({"a.txt"}, {.sequence_length = 3}),
              IsBadInput("a.txt has 3 tokens, but a sample takes 4"));
  EXPECT_THAT(Open({"a.txt"}, {.vocab_size = 'z'}),
              IsBadInput("a.txt has the token 122 at offset 2"));
  EXPECT_THAT(Open({"a.txt"}, {.pack = true}),
              IsBadInput("nothing says where the examples of a.txt end"));
  Write("a.bin", std::string("\1\0\2\0\3\0\4\0", 8));
  EXPECT_THAT(Open({"a.bin"}, {.vocab_size = 100}, {.width = 4}),
              IsBadInput("a.bin has the token 131073 at offset 0 (byte 0, as uint32)"));
}

TEST_F(TokenSourceTest, ReadsBeyond4GiBAndChecksWhatTheStartDidNot) {
  constexpr int64_t kFar = (int64_t{1} << 31) + 4;  // In tokens. The file is sparse.
  std::ofstream("a.bin", std::ios::binary).seekp(2 * kFar) << "\x40\x9C\x41\x9C\x42\x9C\xFF\xFF";
  std::filesystem::resize_file("a.bin", int64_t{5} << 30);
  const auto source =
      Open({"a.bin"}, {.sequence_length = 2, .vocab_size = 50'000}, {.width = 2}).value();
  EXPECT_TRUE(
      Near(source->Read({kFar / 2, kFar / 2 + 1})->at("tokens")[0], Values({40'000, 40'001})));
  EXPECT_THAT(source->Read({kFar / 2 + 1, kFar / 2 + 2}),
              IsBadInput("a.bin has the token 65535 at offset 2147483655"));
  std::filesystem::remove("a.bin");
}

TEST_F(TokenSourceTest, AMaskHidesTargetsAndNoInputs) {
  const Batch batch = MakeTokenSource({Words("ABcd EFg")}, {.sequence_length = 3, .pack = false})
                          .value()
                          ->Read({0, 2})
                          .value();
  EXPECT_THAT(Rows(batch.at("tokens")), ElementsAre("ABc", "dEF"));
  EXPECT_THAT(Targets(batch), ElementsAre("-cd", "--g"));
}

TEST_F(TokenSourceTest, PacksWholeExamplesWithTheirOwnPositions) {
  const auto source =
      MakeTokenSource({Words("ABcd Efg h Ijk Lmnopq")}, {.sequence_length = 5, .pack = true})
          .value();
  ASSERT_EQ(source->size(), 3);
  const Batch batch = source->Read({0, 3}).value();
  EXPECT_THAT(Rows(batch.at("tokens").clamp_min('.')), ElementsAre("ABcEf", "Ij...", "Lmnop"));
  EXPECT_THAT(Targets(batch), ElementsAre("-cdfg", "jk---", "mnopq"));
  EXPECT_THAT(Rows(batch.at("positions") + '0'), ElementsAre("01201", "01000", "01234"));
  EXPECT_THAT(source->Read({1, 1})->at("positions").sizes(), ElementsAre(0, 5));
}

TEST_F(TokenSourceTest, ChatsArePackedByDefaultAndPlainDocumentsAreNot) {
  TokenFile file = Words("ABcd Efg h");
  const auto first_row = [&] {
    return Rows(
        MakeTokenSource({file}, {.sequence_length = 5}).value()->Read({0, 1})->at("tokens"));
  };
  EXPECT_THAT(first_row(), ElementsAre("ABcEf"));
  file.mask.reset();
  EXPECT_THAT(first_row(), ElementsAre("ABcdE"));
}

TEST_F(TokenSourceTest, AFileThatChangesOrGoesIsAnErrorAndNeverOtherTokens) {
  Write("a.txt", "abcdefghi");
  const auto source = Open({"a.txt"}, {.sequence_length = 3}).value();
  const auto time = std::filesystem::last_write_time("a.txt");
  Write("a.txt", "abcdEfghi");
  std::filesystem::last_write_time("a.txt", time + std::chrono::seconds(1));
  EXPECT_TRUE(absl::IsDataLoss(source->Read({0, 1}).status()));
  std::filesystem::remove("a.txt");
  EXPECT_THAT(source->Read({0, 1}).status().message(), testing::HasSubstr("a.txt"));
}

TEST_F(TokenSourceTest, EveryExampleOfManyIsPackedOnce) {
  std::string text = "ab";
  for (int i = 0; i < 1000; ++i) {
    text += " " + std::string(2 + i * i % 7, static_cast<char>('a' + i % 26));
  }
  const auto source = MakeTokenSource({Words(text)}, {.sequence_length = 9, .pack = true}).value();
  std::string seen;
  for (const std::string& row : Targets(source->Read({0, source->size()}).value())) seen += row;
  std::erase(seen, '-');
  std::string wanted;
  for (size_t i = 1; i < text.size(); ++i) {
    if (text[i] != ' ' && text[i - 1] != ' ') wanted += text[i];
  }
  EXPECT_EQ(seen, wanted);
}

TEST_F(TokenSourceTest, ALongExampleIsCutOnlyIfAsked) {
  EXPECT_THAT(MakeTokenSource({Words("ab cdefgh")}, {.sequence_length = 3, .pack = true}),
              IsBadInput("too short for 1 of the 2 examples of words. Use 5"));
  const auto source =
      MakeTokenSource(
          {Words("ab cdefgh")},
          {.sequence_length = 3, .pack = true, .long_examples = LongExamples::kTruncate})
          .value();
  EXPECT_THAT(Targets(source->Read({0, 2}).value()), ElementsAre("b--", "def"));
  EXPECT_EQ(source->Describe(), "words (packed; 66% full; 1 examples truncated)");
}

TEST_F(TokenSourceTest, SplittingKeepsEveryTargetOnceAndInOrder) {
  const auto rows = [](const std::string& text) {
    const auto source =
        MakeTokenSource({Words(text)},
                        {.sequence_length = 3, .pack = true, .long_examples = LongExamples::kSplit})
            .value();
    return Targets(source->Read({0, source->size()}).value());
  };
  EXPECT_THAT(rows("ab cdefgh ij"), ElementsAre("b--", "def", "ghj"));
  // Some examples span several marks of the index.
  std::string text = "ab";
  std::string wanted = "b";
  for (int i = 0; i < 60; ++i) {
    text += " a";
    for (int j = 0; j <= i * i * i % 1999; ++j)
      wanted += (text += static_cast<char>('a' + j % 26)).back();
  }
  std::string seen;
  for (const std::string& row : rows(text)) seen += row;
  std::erase(seen, '-');
  EXPECT_EQ(seen, wanted);
}

TEST_F(TokenSourceTest, ALargeFilesIndexIsBuiltOnceUnlessItIsDamagedOrTheFileChanges) {
  setenv("TESSERA_CACHE", std::filesystem::absolute("cache").c_str(), /*overwrite=*/1);
  int64_t builds = 0;
  const auto version = [&](std::string_view kind) {
    const auto build = [&] { return std::vector<int64_t>(5000, ++builds); };
    return CachedIndex::Of(DataFile::Open("big").value(), kind, build)->values().back();
  };
  Write("big", std::string(1 << 16, 'a'));
  EXPECT_EQ(version("one"), 1);
  EXPECT_EQ(version("other"), 2);
  EXPECT_EQ(version("one"), 1);
  for (const auto& entry : std::filesystem::directory_iterator("cache/indexes")) {
    std::filesystem::resize_file(entry, 800);
  }
  EXPECT_EQ(version("one"), 3);
  Write("big", std::string(1 << 16, 'b'));
  EXPECT_EQ(version("one"), 4);
  EXPECT_EQ(version("one"), 4);
}

TEST_F(TokenSourceTest, ItsIdentityFollowsTheTokensAndNotTheName) {
  const auto identity = [](const std::string& name, const std::string& text) {
    Write(name, text);
    return Open({name}, {}).value()->Identity();
  };
  EXPECT_EQ(identity("a.txt", "abcd"), identity("b.txt", "abcd"));
  EXPECT_NE(identity("a.txt", "abcd"), identity("a.txt", "abed"));
}

TEST_F(TokenSourceTest, AMixtureKeepsItsSharesAndEachSourcesOrder) {
  std::vector<WeightedSource> sources;
  for (const auto& [text, weight] : {std::pair{"abc.", 0.5}, {"jk.", 0.3}, {"vwxyz.", 0.2}}) {
    sources.push_back({MakeTokenSource({Words(text)}, {.pack = false}).value(), weight});
  }
  const auto mixture = Mix(std::move(sources));
  EXPECT_EQ(mixture->size(), 10);
  for (const int64_t start : {int64_t{0}, int64_t{1} << 50}) {
    const std::string stream =
        Rows(mixture->Read({start, start + 1000})->at("tokens").view({1, -1}))[0];
    for (const auto& [letters, share] :
         {std::pair<std::string, int>{"abc", 500}, {"jk", 300}, {"vwxyz", 200}}) {
      std::string own = stream;
      std::erase_if(own, [&](char letter) { return letters.find(letter) == std::string::npos; });
      EXPECT_NEAR(own.size(), share, 1);
      const size_t first = start == 0 ? 0 : letters.find(own[0]);
      for (size_t i = 0; i < own.size(); ++i) {
        ASSERT_EQ(own[i], letters[(first + i) % letters.size()]);
      }
    }
  }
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
