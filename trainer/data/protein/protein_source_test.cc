// From manifests and structures to batches.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "models/evoformer/features.h"
#include "models/layers/loss.h"
#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "tests/support/test_data.h"
#include "trainer/data/protein/protein_source.h"
#include "trainer/data/protein/synthetic.h"

namespace tessera {
namespace {

using testing::ElementsAre;

class ProteinSourceTest : public InTempFolder {
 protected:
  // The query is ARGNDMCQ. Its A and N are missing, its M is modified, and its Q has no C-beta.
  // They lie along a line.
  ProteinSourceTest() {
    std::filesystem::create_directory("set é");
    Write("set é/a.a3m", ">q\nARGNDMCQ\n>a\nAR-NkkDMCQ\n");
    Write("set é/b.a3m", ">q\nARGNDMCQ\n>b\nWWWWWWWW\n");
    Write("set é/a.pdb", Chain('A', 3.8) + Chain('B', 3.0));
  }

  // It has a TER at its break, and none at its end.
  static std::string Chain(char chain, double spacing) {
    std::string pdb;
    for (int number = 0;
         const std::string name : {"", "ARG", "GLY", "", "ASP", "MSE", "CYS", "GLN"}) {
      if (++number == 4) pdb += "TER\r\n";
      for (const std::string atom : {"CA", "CB"}) {
        if (name.empty() || (atom == "CB" && (name == "GLY" || name == "GLN"))) continue;
        absl::StrAppendFormat(
            &pdb, "%-6s%5d  %-3s %s %c%4d    %8.3f%8.3f%8.3f  1.00  0.00           C\r\n",
            name == "MSE" ? "HETATM" : "ATOM", number, atom, name, chain, 100 + number,
            spacing * number, atom == "CB" ? 1.5 : 0, 0.0);
      }
    }
    return pdb;
  }

  static absl::StatusOr<Proteins> Manifest(const std::string& text) {
    Write("set é/m.jsonl", text);
    return OpenProteins({"set é/m.jsonl"});
  }

  static std::vector<int64_t> Row(const at::Tensor& x) {
    return {x.data_ptr<int64_t>(), x.data_ptr<int64_t>() + x.numel()};
  }
};

TEST_F(ProteinSourceTest, AManifestMergesAlignmentsAndMasksUnresolvedResidues) {
  const Proteins proteins =
      Manifest(
          R"({"name": "x", "alignments": ["a.a3m", "b.a3m"], "structure": "a.pdb", "chain": "A"})")
          .value();
  const Batch batch =
      MakeProteinSource(proteins, {{.sequences = 4, .residues = 9}})->Read({0, 1}).value();
  EXPECT_THAT(Row(batch.at("msa")[0][0]), ElementsAre(0, 1, 7, 2, 3, 12, 4, 5, kGap));
  EXPECT_THAT(Row(batch.at("msa_mask")[0].sum(1)), ElementsAre(8, 8, 8, 0));
  EXPECT_THAT(Row(batch.at("deletions")[0].sum(0)), ElementsAre(0, 0, 0, 0, 2, 0, 0, 0, 0));
  // From R: 0, 4.085 to glycine's C-alpha, 11.4, 15.2 and 19 Å.
  constexpr int64_t kNone = kIgnoredTarget;
  EXPECT_THAT(Row(batch.at("distance_bins")[0][1]),
              ElementsAre(kNone, 0, 6, kNone, 30, 42, 54, kNone, kNone));
  EXPECT_TRUE(Equal(batch.at("distance_bins"), batch.at("distance_bins").mT()));
}

TEST_F(ProteinSourceTest, AmbersResidueNamesAreTheUsualOnes) {
  const std::string query = ReadAlignment("set é/a.a3m")->at(0).residues;
  Write("amber.pdb", absl::StrReplaceAll(Chain('A', 3.8), {{"ASP", "ASH"}, {"CYS", "CYX"}}));
  EXPECT_EQ(ReadChain({"amber.pdb"}, query)->positions,
            ReadChain({"set é/a.pdb", "A"}, query)->positions);
}

TEST_F(ProteinSourceTest, AManifestIsReadLazilyAndItsErrorsNameTheLine) {
  const auto source = MakeProteinSource(
      Manifest("\xEF\xBB\xBF{\"alignments\": \"a.a3m\"}\r\n\r\n{\"alignments\": [\"later.a3m\"]}")
          .value(),
      {});
  EXPECT_EQ(source->size(), 2);
  EXPECT_THAT(source->Read({0, 1}), IsOk());
  EXPECT_THAT(source->Read({1, 2}), IsBadInput("m.jsonl:3: Cannot read set é/later.a3m"));

  const auto skipping = MakeProteinSource(
      Manifest("{\"alignments\": \"a.a3m\"}\n{\"alignments\": [\"later.a3m\"], \"skip\": true}")
          .value(),
      {{.sequences = 2, .hidden_fraction = 1}});
  EXPECT_EQ(skipping->Identity(), source->Identity());
  EXPECT_EQ(skipping->Read({1, 2})->at("msa_targets").max().item<int64_t>(), kIgnoredTarget);
  EXPECT_NE(Manifest(R"({"alignments": "a.a3m", "structure": "a.pdb", "chain": "A"})")->checksum,
            Manifest(R"({"alignments": "./a.a3m", "structure": "a.pdb", "chain": "A"})")->checksum);

  Write("set é/other.a3m", ">q\nWYVWYVWY\n");
  Write("set é/bad.cif", "data_x\nloop_\n_a.b\n_a.c\n1\n");
  for (const auto& [line, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"alignments": "a.a3m", "struture": "a.pdb"})",
            "m.jsonl:1: There is no key \"struture\""},
           {R"({"alignments": ["a.a3m", "x/../../a.a3m"]})", "leads outside the manifest's folder"},
           {R"({"alignments": "a.a3m", "structure": "/a.pdb"})",
            "leads outside the manifest's folder"},
           {R"({"alignments": [1]})", "must list the names of files"},
           {R"({"structure": "a.pdb"})", "has no \"alignments\""},
           {R"({"alignments": "a.a3m", "chain": "A"})", "but no \"structure\""},
           {R"({"alignments": "a.a3m")", "m.jsonl:1"},
           {R"({"alignments": "a.a3m", "structure": "a.pdb"})",
            "needs a \"chain\". By their authors' names, it has A, B."},
           {R"({"alignments": "a.a3m", "structure": "a.pdb", "chain": "C"})",
            "has no protein chain C"},
           {R"({"alignments": "a.a3m", "structure": "a.a3m"})", "a.a3m has no"},
           {R"({"alignments": "a.a3m", "structure": "bad.cif"})",
            "Cannot read the structure set é/bad.cif"},
           {R"({"alignments": "other.a3m", "structure": "a.pdb", "chain": "B"})",
            "chain B, has another sequence"}}) {
    EXPECT_THAT(Manifest(line), IsBadInput(message));
  }
}

TEST_F(ProteinSourceTest, ASampleDependsOnlyOnTheSeedAndItsPosition) {
  const auto source = [](uint64_t seed) {
    return MakeProteinSource(
        SyntheticProtein(false),
        {{.sequences = 20, .residues = 11, .hidden_fraction = 0.15, .seed = seed}});
  };
  const Batch all = source(1)->Read({0, 200}).value();
  const Batch part = source(1)->Read({7, 9}).value();
  for (const auto& [name, tensor] : part) {
    EXPECT_TRUE(Equal(tensor, all.at(name).slice(0, 7, 9))) << name;
  }
  EXPECT_FALSE(Equal(source(2)->Read({7, 9})->at("msa"), part.at("msa")));
  EXPECT_THAT(source(1)->Read({})->at("distance_bins").sizes(), ElementsAre(0, 11, 11));

  const at::Tensor hidden = all.at("msa").eq(kHiddenResidue);
  EXPECT_TRUE(Equal(hidden, all.at("msa_targets").ne(kIgnoredTarget)));
  EXPECT_FALSE(hidden.select(1, 0).any().item<bool>());
  EXPECT_NEAR(hidden.slice(1, 1).to(at::kDouble).mean().item<double>(), 0.15, 0.01);

  // Every crop comes up, and its rows are those of the alignment.
  const Alignment alignment = SyntheticProtein(false).readers[0]()->alignment;
  const at::Tensor shown = at::where(hidden, all.at("msa_targets"), all.at("msa")).to(at::kChar);
  std::set<size_t> starts;
  for (int64_t sample = 0; sample < 200; ++sample) {
    const auto text = [&](int64_t row) {
      return std::string(static_cast<const char*>(shown[sample][row].data_ptr()), 11);
    };
    const size_t start = alignment[0].residues.find(text(0));
    starts.insert(start);
    EXPECT_TRUE(std::ranges::any_of(alignment, [&](const AlignedRow& row) {
      return row.residues.substr(start, 11) == text(19);
    }));
  }
  EXPECT_EQ(starts.size(), 32 - 11 + 1);
}

TEST_F(ProteinSourceTest, ARealStructureHasItsKnownDistances) {
  TESSERA_SKIP_WITHOUT("protein");
  const std::string query =
      ReadAlignment(TestData("protein/2q2k_A_uniprot_hits.sto"))->at(0).residues;
  std::string mutant = query;
  mutant[40] = mutant[40] == 0 ? 1 : 0;
  // The mutant is in no file, so it has to be aligned.
  for (const std::string& sequence : {query, mutant}) {
    const Positions positions = ReadChain({TestData("protein/2q2k.cif"), "A"}, sequence)->positions;
    ASSERT_EQ(positions.size(), 70);
    for (int number = 1; number <= 70; ++number) {
      EXPECT_EQ(positions[number - 1].has_value(), number >= 23 && number <= 67) << number;
    }
    const auto distance = [&](int first, int second) {
      const auto a = positions[first - 1].value();
      const auto b = positions[second - 1].value();
      return std::hypot(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
    };
    EXPECT_NEAR(distance(24, 25), 5.628, 5e-4);
    EXPECT_NEAR(distance(28, 60), 19.570, 5e-4);
    EXPECT_NEAR(distance(30, 49), 18.787, 5e-4);
  }
  // Here the chain's first 8 residues are a tag, which is no part of the query.
  std::string untagged = query;
  untagged.replace(22, 8, std::string(8, static_cast<char>(kResidueLetters.find('W'))));
  const Positions rest = ReadChain({TestData("protein/2q2k.cif"), "A"}, untagged)->positions;
  for (int i = 0; i < 70; ++i) EXPECT_EQ(rest[i].has_value(), i >= 30 && i < 67) << i;

  const std::string unrelated = ReadAlignment(TestData("protein/deep_1024x73.a3m"))->at(0).residues;
  EXPECT_THAT(ReadChain({TestData("protein/2q2k.cif"), "A"}, unrelated).status(),
              IsBadInput("has another sequence"));
}

}  // namespace
}  // namespace tessera
