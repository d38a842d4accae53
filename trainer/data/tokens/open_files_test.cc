#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/support/temp_folder.h"
#include "trainer/data/tokens/open_files.h"

namespace tessera {
namespace {

using testing::ElementsAre;
using Ids = std::vector<int64_t>;

std::string Bytes(const Ids& ids, int width, bool big_endian = false) {
  std::string bytes;
  for (const int64_t id : ids) {
    for (int i = 0; i < width; ++i) {
      bytes += static_cast<char>(id >> 8 * (big_endian ? width - 1 - i : i));
    }
  }
  return bytes;
}

Ids Scattered(int64_t count, int64_t vocab_size) {
  Ids ids;
  for (int64_t i = 0; i < count; ++i) ids.push_back((i * i * 7919 + 40'000) % vocab_size);
  return ids;
}

std::string Npy(const std::string& header, const std::string& data, int version = 1) {
  return absl::StrCat("\x93NUMPY", Bytes({version, 0}, 1),
                      Bytes({std::ssize(header)}, version == 1 ? 2 : 4), header, data);
}

std::string Header(const std::string& descr, const std::string& shape) {
  return absl::StrCat("{'descr': '", descr, "', 'fortran_order': False, 'shape': (", shape,
                      "), }  \n");
}

std::string LlmC(const Ids& header, const std::string& data) {
  return Bytes(header, 4) + std::string(1012, '\0') + data;
}

// With one document for each two sequences.
std::string Index(int code, int width, const Ids& lengths) {
  Ids offsets = {0};
  for (const int64_t length : lengths) offsets.push_back(offsets.back() + length * width);
  offsets.pop_back();
  Ids documents;
  for (int64_t i = 0; i <= std::ssize(lengths); i += 2) documents.push_back(i);
  return absl::StrCat(std::string("MMIDIDX\0\0", 9), Bytes({1}, 8), Bytes({code}, 1),
                      Bytes({std::ssize(lengths), std::ssize(documents)}, 8), Bytes(lengths, 4),
                      Bytes(offsets, 8), Bytes(documents, 8));
}

class OpenFilesTest : public InTempFolder {
 protected:
  static absl::StatusOr<Ids> Open(const std::string& bytes,
                                  const TokenFileOptions& options = {.vocab_size = 50'000},
                                  const std::string& name = "a.bin") {
    Write(name, bytes);
    const auto files = OpenTokenFiles({name}, options);
    if (!files.ok()) return files.status();
    const TokenArray& tokens = files->at(0).tokens;
    return tokens.Read({0, tokens.size()});
  }

  const Ids ids_ = Scattered(200, 50'000);
};

TEST_F(OpenFilesTest, EveryFormatGivesTheSameTokens) {
  for (const std::string& bytes :
       {Bytes(ids_, 2), Bytes(ids_, 4), Bytes(ids_, 8), LlmC({20240520, 1, 200}, Bytes(ids_, 2)),
        LlmC({20240801, 7, 200}, Bytes(ids_, 4)), Npy(Header("<u2", "200,"), Bytes(ids_, 2)),
        Npy(Header(">u2", "200L,"), Bytes(ids_, 2, true), 2),
        Npy(Header(">i4", "20, 10"), Bytes(ids_, 4, true), 3),
        Npy(R"({"shape":(200,1),"fortran_order":True,"descr":"<i8"})", Bytes(ids_, 8))}) {
    for (const char* const name : {"a.bin", "a.npy", "a.TOKENS"}) {
      EXPECT_EQ(Open(bytes, {.vocab_size = 50'000}, name), absl::StatusOr<Ids>(ids_))
          << name << bytes.substr(0, 60);
    }
  }
  for (const auto& [code, width] : {std::pair{8, 2}, {4, 4}, {5, 8}}) {
    Write("a.idx", Index(code, width, {50, 60, 70, 20}));
    EXPECT_EQ(Open(Bytes(ids_, width)), absl::StatusOr<Ids>(ids_));
    const TokenFile::Examples examples = OpenTokenFiles({"a.*n", "a.bin"})->at(0).examples.value();
    EXPECT_THAT(examples.starts({0, examples.count + 1}).value(), ElementsAre(0, 110, 200));
  }
}

TEST_F(OpenFilesTest, AWrongWidthIsAnErrorAndNeverGarbage) {
  EXPECT_THAT(Open(Bytes({1, 2, 3, 4}, 4), {2, 100}), IsBadInput("It looks like UINT32"));
  EXPECT_THAT(Open(Bytes({1, 2, 3, 4}, 2), {1, 100}), IsBadInput("It looks like UINT16"));
  EXPECT_THAT(Open(Bytes(ids_, 8), {2, 50'000}), IsBadInput("It looks like UINT64"));
  EXPECT_THAT(Open(Bytes(Scattered(200, 150'000), 4), {2, 65'536}),
              IsBadInput("It looks like UINT32"));
  EXPECT_THAT(Open(Bytes({1, 2, 3}, 2), {4, 100}), IsBadInput("6 bytes are no multiple of 4"));
  EXPECT_THAT(Open(Bytes(ids_, 2), {2, 65'536}), IsOk());
  EXPECT_THAT(Open(Bytes(ids_, 2), {2, 65'537}), IsBadInput("does not hold a vocabulary of 65537"));
  EXPECT_THAT(Open(Bytes(ids_, 2), {1, 50'000}), IsBadInput("does not hold a vocabulary"));
}

TEST_F(OpenFilesTest, AWidthIsInferredOnlyWhenThatIsSafe) {
  for (const auto& [vocab_size, width] : {std::pair{65, 2},
                                          {65, 4},
                                          {256, 2},
                                          {65'536, 2},
                                          {65'536, 4},
                                          {150'000, 4},
                                          {150'000, 8}}) {
    const Ids ids = Scattered(20'001, vocab_size);
    EXPECT_EQ(Open(Bytes(ids, width), {.vocab_size = vocab_size}), absl::StatusOr<Ids>(ids));
  }
  EXPECT_EQ(OpenTokenFiles({"a.bin"}, {.vocab_size = 150'000})->at(0).format,
            "no header, width inferred");
  EXPECT_THAT(Open(Bytes(ids_, 2), {.vocab_size = 256}), IsBadInput("the token 40000 at offset 0"));
  EXPECT_THAT(Open(Bytes(ids_, 2), {.vocab_size = 128'000}), IsBadInput("data.token_dtype"));
  EXPECT_THAT(Open(Bytes(Scattered(200, 150'000), 4), {.vocab_size = 65'536}),
              IsBadInput("as uint32"));
  EXPECT_THAT(Open(Bytes(Scattered(200, 256), 1), {.vocab_size = 256}),
              IsBadInput("data.token_dtype"));
  EXPECT_THAT(Open(Bytes(ids_, 2) + "x"), IsBadInput("no whole number of uint16"));
  EXPECT_THAT(Open(Bytes({1, 2, 3}, 2)), IsBadInput("too few tokens"));
  EXPECT_THAT(Open(Bytes(ids_, 2), {}), IsBadInput("no vocabulary"));
}

TEST_F(OpenFilesTest, OnlyTheNameOfATokenFileAllowsInference) {
  const TokenFileOptions inferring{.vocab_size = 50'000};
  EXPECT_THAT(Open(Bytes(ids_, 2), inferring, "shard-1"), IsBadInput("set data.token_dtype"));
  EXPECT_EQ(Open(Bytes(ids_, 2), {2, 50'000}, "shard-1"), absl::StatusOr<Ids>(ids_));
  EXPECT_EQ(Open(Npy(Header("<u2", "200,"), Bytes(ids_, 2)), inferring, "shard-1"),
            absl::StatusOr<Ids>(ids_));
}

TEST_F(OpenFilesTest, TextBooleansAndBytesNeverPassForWiderTokens) {
  std::string json;
  std::string cyrillic;  // In Windows-1251.
  Ids booleans;
  Ids small;
  for (int i = 0; i < 400; ++i) {
    absl::StrAppend(&json, "{\"text\": \"caf\xC3\xA9 number ", i * i, "\"}\r\n");
    absl::StrAppend(&cyrillic, "\xEF\xF0\xE8\xE2\xE5\xF2 \xEC\xE8\xF0 ", i * i, "\n");
    booleans.insert(booleans.end(), 1 + i * i % 11, i % 2);
    for (int j = 0; j < 8; ++j) small.push_back((i * i + j * 31) % 67 % 65);
  }
  for (std::string bytes : {json, cyrillic, Bytes(booleans, 1), Bytes(small, 1)}) {
    bytes.resize(bytes.size() / 8 * 8);
    for (const char* const name : {"a.bin", "a.jsonl"}) {
      EXPECT_THAT(Open(bytes, {.vocab_size = 65'536}, name), IsBadInput("data.token_dtype"));
      for (const int width : {2, 4}) {
        EXPECT_THAT(Open(bytes, {width, 65'536}, name), IsBadInput("text, booleans or one-byte"));
      }
    }
  }
  EXPECT_THAT(Open("Just a rather short note", {2, 65'536}), IsBadInput("text, booleans"));
  EXPECT_THAT(Open(Bytes(ids_, 2), {.vocab_size = 50'000, .check_content = false}, "a.dat"),
              IsOk());
  EXPECT_EQ(Open(json, {1, 256})->size(), json.size());
}

TEST_F(OpenFilesTest, ArchivesAndTextForATokenizerAreRefused) {
  EXPECT_THAT(Open("\x1F\x8B\x08" + Bytes(ids_, 2)), IsBadInput("is a gzip file"));
  EXPECT_THAT(Open("Some words.", {.has_tokenizer = true}, "a.txt"),
              IsBadInput("tessera tokenize"));
}

TEST_F(OpenFilesTest, OlmoCoresLabelMasksGoWithTheirTokens) {
  Write("token_ids_part_0000.npy", Bytes(ids_, 4));
  Write("labels_mask_part_0000.npy", std::string(150, '\0') + std::string(50, '\1'));
  const std::vector<TokenFile> files = OpenTokenFiles({"*.npy"}, {.vocab_size = 100'278}).value();
  ASSERT_EQ(files.size(), 1);
  EXPECT_THAT(files[0].mask.value().Read({149, 151}).value(), ElementsAre(0, 1));
  EXPECT_FALSE(
      OpenTokenFiles({"*.npy"}, {.vocab_size = 100'278, .olmo_label_masks = false})->at(0).mask);
  Write("labels_mask_part_0000.npy", std::string(150, '\1'));
  EXPECT_THAT(OpenTokenFiles({"*.npy"}, {.vocab_size = 100'278}).status(),
              IsBadInput("does not go with"));
}

TEST_F(OpenFilesTest, AFileThatIsCutAnywhereIsRefused) {
  for (const std::string& whole :
       {Npy(Header("<u2", "200,"), Bytes(ids_, 2)), LlmC({20240520, 1, 200}, Bytes(ids_, 2))}) {
    for (size_t size = 1; size < whole.size(); ++size) {
      EXPECT_THAT(Open(whole.substr(0, size)), IsBadInput("a.bin")) << size;
    }
    EXPECT_THAT(Open(whole + "xx"), IsBadInput("is too long"));
  }
  const std::string index = Index(8, 2, {150, 50});
  for (size_t size = 0; size < index.size(); ++size) {
    Write("a.idx", index.substr(0, size));
    EXPECT_THAT(Open(Bytes(ids_, 2)), IsBadInput("a.idx")) << size;
  }
  Write("a.idx", index);
  EXPECT_THAT(Open(Bytes(ids_, 2).substr(2)), IsBadInput("Is it cut short?"));
}

TEST_F(OpenFilesTest, AbsurdHeadersAreRefused) {
  EXPECT_THAT(Open(Npy(Header("<f4", "1,"), "abcd")), IsBadInput("holds NumPy's '<f4'"));
  EXPECT_THAT(Open(Npy(Header("|O", "1,"), "abcd")), IsBadInput("must be integers"));
  EXPECT_THAT(Open(Npy(Header("<u2", "4611686018427387904, 4"), "")),
              IsBadInput("impossible shape"));
  EXPECT_THAT(Open(Npy(Header("<u2", "-1,"), "")), IsBadInput("impossible shape"));
  EXPECT_THAT(Open(Npy("{'descr':'<u2','fortran_order':True,'shape':(2,2)}", "abcdefgh")),
              IsBadInput("column after column"));
  EXPECT_THAT(Open(Npy("no dict at all", "")), IsBadInput("damaged NumPy header"));
  EXPECT_THAT(Open(Npy(std::string(70'000, ' '), "", 2)), IsBadInput("the limit is 65536"));
  EXPECT_THAT(Open(Npy(Header("<u2", "0,"), "", 9)), IsBadInput("format 9"));
  EXPECT_THAT(Open(LlmC({20240520, 2, 0}, "")), IsBadInput("llm.c version 2"));
  Write("a.idx", Index(6, 8, {1, 1}));
  EXPECT_THAT(Open(Bytes({1, 2}, 8)), IsBadInput("dtype code 6"));
  Write("a.idx", Index(8, 2, {1, 1}).replace(18, 8, Bytes({int64_t{1} << 62}, 8)));
  EXPECT_THAT(Open(Bytes({1, 2}, 2)), IsBadInput("cannot hold its 4611686018427387904 sequences"));
}

TEST_F(OpenFilesTest, CompanionsAreFoundAndAreNoTokenFiles) {
  Write("a.npy", Npy(Header("<u2", "3,"), Bytes({5, 6, 7}, 2)));
  Write("a.mask.npy", Npy(Header("|b1", "3,"), Bytes({0, 1, 1}, 1)));
  Write("a.starts.npy", Npy(Header("<i8", "2,"), Bytes({0, 3}, 8)));
  const std::vector<TokenFile> files = OpenTokenFiles({"*"}).value();
  ASSERT_EQ(files.size(), 1);
  EXPECT_EQ(files[0].mask.value().At(1).value(), 1);
  EXPECT_EQ(files[0].examples.value().count, 1);
  EXPECT_THAT(OpenTokenFiles({"a.mask.npy"}).status(), IsBadInput("is a mask or an index"));
  Write("a.npy", Npy(Header("<u2", "2,"), Bytes({5, 6}, 2)));
  EXPECT_THAT(OpenTokenFiles({"a.npy"}).status(),
              IsBadInput("a.mask.npy does not go with the 2 tokens"));
}

TEST_F(OpenFilesTest, BadPatternsAreNamed) {
  std::filesystem::create_directory("corpus");
  EXPECT_THAT(OpenTokenFiles({"b*.txt"}).status(), IsBadInput("No file matches \"b*.txt\""));
  EXPECT_THAT(OpenTokenFiles({"**/*.txt"}).status(), IsBadInput("No file matches"));
  EXPECT_THAT(OpenTokenFiles({"corpus"}).status(), IsBadInput("corpus/*.txt"));
}

}  // namespace
}  // namespace tessera
