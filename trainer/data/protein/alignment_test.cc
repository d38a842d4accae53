#include <zlib-ng.h>

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "models/evoformer/features.h"
#include "tests/support/temp_folder.h"
#include "tests/support/test_data.h"
#include "trainer/data/protein/alignment.h"

namespace tessera {
namespace {

using testing::ElementsAre;

class AlignmentTest : public InTempFolder {
 protected:
  static absl::StatusOr<Alignment> Parse(const std::string& text) {
    Write("a", text);
    return ReadAlignment("a");
  }

  // Each column as its letter, after its deletions if there are any.
  static std::vector<std::string> Shown(const absl::StatusOr<Alignment>& alignment) {
    if (!alignment.ok()) return {std::string(alignment.status().message())};
    std::vector<std::string> rows;
    for (const AlignedRow& row : *alignment) {
      const std::string& residues = row.residues;
      const std::vector<uint32_t> deletions = row.Deletions();
      std::string& text = rows.emplace_back();
      for (size_t i = 0; i < residues.size(); ++i) {
        if (deletions[i] > 0) absl::StrAppend(&text, deletions[i]);
        text += kResidueLetters[residues[i]];
      }
    }
    return rows;
  }

  static std::string Zipped(const std::string& text) {
    gzFile file = zng_gzopen("zipped", "wb");
    zng_gzwrite(file, text.data(), text.size());
    zng_gzclose(file);
    return Read("zipped");
  }
};

constexpr const char* kA3m =
    "#5\t1\n>ss_pred\nCCHHH\n>ss_conf\n98765\n>query a name\nARN\nDC\n\n>one\nAkl-N..DvCyy\n# A "
    "remark\n>two\nBZUJO\n";
constexpr const char* kStockholm =
    "# STOCKHOLM 1.0\n#=GF ID x\n\n#=GS one DE a name\nquery A..RN-\n#=GR query PP 9..99.\none   "
    "Akl.N.\ntwo\tB--ZU.\n#=GC RF x..xx.\n\nquery D.C..\none   DvCyy\ntwo   j~O..\n//\n";

TEST_F(AlignmentTest, BothFormatsReadAsTheToolsWriteThem) {
  for (const std::string text : {kA3m, kStockholm}) {
    const size_t half = text.size() / 2;
    for (const std::string& form :
         {text, "\xEF\xBB\xBF" + text, absl::StrReplaceAll(text, {{"\n", " \r\n"}}),
          absl::StrReplaceAll(text, {{"\n", "\r"}}), text.substr(0, text.size() - 1),
          text + std::string(3, '\0'),
          absl::StrReplaceAll(text, {{">two", std::string("\0>two", 5)}}), Zipped(text),
          Zipped(text.substr(0, half)) + Zipped(text.substr(half))}) {
      EXPECT_THAT(Shown(Parse(form)), ElementsAre("ARNDC", "A2-ND1C", "DECXX"));
    }
  }
}

TEST_F(AlignmentTest, ColumnsWhereTheQueryHasAGapAreInsertions) {
  for (const std::string text :
       {">q\nA--RND-C\n>one\nAKL-NDVC\n", ">q\na--rnd-c\n>one\nakl-ndvc\n",
        ">q\nA--RND-C*\n>one\nAKL-NDVC*\n", ">q\nA..RND.C\n>one\nAkl-NDvC\n",
        "CLUSTAL W (1.83)\n\nq   A--RN 3\none AKL-N 4\n    *   *\n\nq   D-C\none DVC\n"}) {
    EXPECT_THAT(Shown(Parse(text)), ElementsAre("ARNDC", "A2-ND1C")) << text;
  }
  Write("a", ">q\nA--RND-C\n>one\nAKL-NDVC\n");
  EXPECT_THAT(Shown(ReadAlignment("a", {.version = 1})), ElementsAre("A--RND-C", "AKL-NDVC"));
}

TEST_F(AlignmentTest, AMistakeNamesTheFileAndLine) {
  const std::string sto = "# STOCKHOLM 1.0\n";
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {">q\nARN\n>a\nA\nR\n>b\nARN", "a:5: This sequence has 2 columns, but the query has 3."},
           {">q\r\nARN\r\n>a\r\n", "a:3: This sequence has 0 columns"},
           {">q\nARN\n>a\nA*N", "a:4: '*' is no residue"},
           {std::string(">q\nA\0N", 6), "a:2: '\\x00' is no residue"},
           {">q\n>a\nARN", "a:1: The query has no residues."},
           {"ARN\n", "a:1: An A3M file begins with >"},
           {"#3,2\t1,1\n>q\nARNDC", "a:1: This is the alignment of a complex"},
           {"CLUSTAL\n\nq ARN\nq ADN\n", "a:4: This block has a second sequence named q."},
           {"\n", "a has no sequences."},
           {"\xFF\xFE>", "a is in UTF-16"},
           {Zipped(kA3m).substr(0, 40), "a is a gzip file that is cut short."},
           {sto + "q ARN\na AR\n//", "a:3: This piece is 2 wide, but the query's is 3."},
           {sto + "q ARN\na ARN\n\nq DC\n//",
            "a:3: This sequence has 3 columns, but the query has 5."},
           {sto + "q A.N\na A1N\n//", "a:3: '1' is no residue"},
           {sto + "q ARN\n", "a:2: The file ends without //"},
           {absl::StrCat(sto, "q ARN\n//\n", sto, "r DC\n//"), "a:5: A second alignment"}}) {
    EXPECT_THAT(Parse(text).status(), IsBadInput(message));
  }
  EXPECT_THAT(ReadAlignment("none").status(), IsBadInput("Cannot read none"));
}

TEST_F(AlignmentTest, MergingKeepsEachSequenceOnce) {
  Write("a", kA3m);
  Write("b", ">q\nARNDC\n>new\nWWWWW\n>again\nA-NDC\n");
  Write("c", ">q\nARNDD\n");
  EXPECT_THAT(Shown(ReadMerged({"a", "b"})), ElementsAre("ARNDC", "A2-ND1C", "DECXX", "WWWWW"));
  EXPECT_THAT(ReadMerged({"a", "c"}).status(), IsBadInput("c has another query than a"));
}

TEST_F(AlignmentTest, RealFilesHaveTheirKnownCounts) {
  TESSERA_SKIP_WITHOUT("protein");
  // Sequences, columns, deletions, gaps and unknown residues.
  const auto counts = [](const std::string& name) {
    const Alignment alignment = ReadAlignment(TestData("protein/" + name)).value();
    std::vector<int64_t> sums = {std::ssize(alignment), std::ssize(alignment[0].residues), 0, 0, 0};
    for (const auto& [residues, insertions] : alignment) {
      for (const auto [column, length] : insertions) sums[2] += length;
      sums[3] += std::ranges::count(residues, kGap);
      sums[4] += std::ranges::count(residues, kUnknownResidue);
    }
    return sums;
  };
  EXPECT_THAT(counts("2q2k_A_uniprot_hits.sto"), ElementsAre(21, 70, 0, 392, 0));
  EXPECT_THAT(counts("2q2k_A_bfd_uniclust_hits.a3m"), ElementsAre(4, 70, 1, 57, 0));
  EXPECT_THAT(counts("deep_1024x73.a3m"), ElementsAre(1024, 73, 239, 10'382, 86));
  EXPECT_EQ(ReadMerged({TestData("protein/2q2k_A_uniprot_hits.sto")})->size(), 4);
}

}  // namespace
}  // namespace tessera
