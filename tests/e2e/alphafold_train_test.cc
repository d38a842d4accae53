// The trainer on an AlphaFold, and `predict`.
#include <ATen/ATen.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/support/proteins.h"
#include "tests/support/ranks.h"
#include "tests/support/trainer_fixture.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::DoubleNear;
using testing::HasSubstr;
using testing::Pointwise;

class AlphaFoldTrainTest : public TrainerFixture {
 protected:
  Outcome Run(const std::string& out, int ranks, const std::vector<std::string>& sets,
              const std::string& command = "train") const {
    std::vector<std::string> flags = {command,
                                      "--out=" + out,
                                      absl::StrCat("--ranks=", ranks),
                                      absl::StrCat("--set=", kTinyAlphaFold),
                                      "--set=data { alignments { validation_draws: 2 } } steps: 3",
                                      "--set=optimizer { learning_rate: 1e-3 }"};
    for (const std::string& set : sets) flags.push_back("--set=" + set);
    return Trainer(flags);
  }

  Outcome Predict(const std::string& input, const std::string& to, int ranks = 1) const {
    return Trainer({"predict", "--out=out", "--input=" + input, "--to=" + to,
                    absl::StrCat("--ranks=", ranks)});
  }

  at::Tensor Exported(const std::string& out) const {
    EXPECT_THAT(Trainer({"export", "--out=" + out, "--to=" + out + "-weights"}), Succeeds());
    const StoredTensors file =
        OpenSafetensors(folder() / (out + "-weights/model.safetensors")).value();
    return file.ReadWhole("structure_module.linear_in.weight").value();
  }

  static constexpr const char* kWide = "parallelism { data { param_dtype: FLOAT64 } }";
  static constexpr const char* kAxial = "parallelism { axial { degree: 2 } }";
};

TEST_F(AlphaFoldTrainTest, TheShippedConfigStartsToLearnTheFold) {
  ASSERT_THAT(
      Trainer({"--config=" + Runfile("configs/alphafold.textproto"), "--out=out", "--ranks=1",
               "--set=steps: 100 data { alignments { validation_draws: 1 } }"}),
      Succeeds());
  for (const char* const key : {"backbone_fape", "distogram", "torsion"}) {
    EXPECT_LT(Column("out", key).back(), 0.9 * Column("out", key)[0]) << key;
  }
  for (const char* const key : {"validation_lddt_ca", "validation_tm_score"}) {
    EXPECT_THAT(Column("out", key).back(), AllOf(testing::Gt(0.1), testing::Lt(1)));
  }
}

TEST_F(AlphaFoldTrainTest, ItVerifiesPlansAndResumesWithItsAverageOnOtherLayouts) {
  EXPECT_THAT(Run("checked", 4, {kAxial}, "verify"), Succeeds());
  EXPECT_THAT(Run("narrow", 2, {kAxial, "parallelism { data { param_dtype: BFLOAT16 } }"}),
              Succeeds());
  EXPECT_THAT(Run("planned", 2, {kAxial}, "plan"), Succeeds());
  const std::string recipe = "optimizer { ema_decay: 0.5 max_sample_grad_norm: 0.1 }";
  ASSERT_THAT(Run("whole", 1, {kWide, recipe}), Succeeds());
  ASSERT_THAT(Run("out", 4, {kWide, recipe, kAxial, "steps: 2"}), Succeeds());
  ASSERT_THAT(Run("out", 3, {kWide, recipe}), Succeeds());
  for (const char* const key : {"loss", "grad_norm"}) {
    EXPECT_THAT(Column("out", key), Pointwise(DoubleNear(1e-10), Column("whole", key)));
  }
  for (const char* const key : {"validation_loss", "validation_tm_score", "validation_rmsd"}) {
    EXPECT_NEAR(Column("out", key).back(), Column("whole", key).back(), 1e-9);
  }
  EXPECT_NEAR(Column("narrow", "loss")[0], Column("whole", "loss")[0], 0.2);
  // The samples' clipped gradients point different ways, so their mean is shorter than each.
  EXPECT_THAT(Column("whole", "grad_norm"),
              testing::Each(AllOf(testing::Gt(0.03), testing::Lt(0.0999))));
}

TEST_F(AlphaFoldTrainTest, ClippingOneSampleIsClippingItsStep) {
  const std::string one = "data { global_batch_size: 1 }";
  ASSERT_THAT(Run("sample", 1, {kWide, one, "optimizer { max_sample_grad_norm: 0.1 }"}),
              Succeeds());
  ASSERT_THAT(Run("step", 1, {kWide, one, "optimizer { max_grad_norm: 0.1 }"}), Succeeds());
  EXPECT_THAT(Column("sample", "grad_norm"), testing::Each(DoubleNear(0.1, 1e-6)));
  EXPECT_THAT(Column("sample", "loss"), Pointwise(DoubleNear(1e-6), Column("step", "loss")));
}

TEST_F(AlphaFoldTrainTest, TheAverageWeighsEachStepsWeightsAndLeavesTrainingAlone) {
  ASSERT_THAT(Run("one", 1, {"steps: 1"}), Succeeds());
  ASSERT_THAT(Run("two", 1, {"steps: 2"}), Succeeds());
  ASSERT_THAT(Run("mean", 1, {"steps: 2 optimizer { ema_decay: 0.5 } validate_every_steps: 1"}),
              Succeeds());
  EXPECT_EQ(Column("mean", "loss"), Column("two", "loss"));
  EXPECT_TRUE(Near(Exported("mean"), (Exported("one") + 2 * Exported("two")) / 3, 1e-6));
}

TEST_F(AlphaFoldTrainTest, PredictWritesStructuresThatTrainingReadsAndNoLayoutChanges) {
  ASSERT_THAT(Run("out", 1, {kWide}), Succeeds());
  std::filesystem::create_directories(folder() / "in/b é");
  Write("in/a.a3m", ">q\nARNDCWGXK\n>r\nAR-DkkCWGAK\n");
  Write("in/b é/one.fasta", ">q\nMK-V\n>r\nMRAV\n");
  Write("in/b é/two.a3m", ">q\nMKV\n>s\nMKL\n");
  Write("in/notes.txt", "");
  EXPECT_THAT(Predict("in", "all").out, HasSubstr("b é.cif: 3 residues, 3 sequences"));
  ASSERT_THAT(Predict("in/a.a3m", "split.cif", 3), Succeeds());
  ASSERT_THAT(Predict("in/a.a3m", "a.pdb"), Succeeds());
  const auto atoms = [&](const std::string& file) {
    const std::string text = ReadText(folder() / file);
    return text.substr(text.find("_atom_site."));
  };
  EXPECT_EQ(atoms("split.cif"), atoms("all/a.cif"));
  EXPECT_EQ(ReadText(folder() / "split.pae.json"), ReadText(folder() / "all/a.pae.json"));
  const auto errors = nlohmann::json::parse(ReadText(folder() / "a.pae.json"));
  EXPECT_EQ(errors.at(0).at("predicted_aligned_error").at(8).size(), 9);
  EXPECT_THAT(ReadText(folder() / "a.pae.png"), testing::StartsWith("\x89PNG"));

  for (const std::string name : {"a.pdb", "split.cif"}) {
    Write("set.jsonl", absl::StrCat(R"({"alignments": "in/a.a3m", "structure": ")", name,
                                    R"(", "templates": ["all/a.cif"]})"));
    ASSERT_THAT(Run(name + "-run", 1, {"data { files: 'set.jsonl' }"}), Succeeds());
  }
  EXPECT_EQ(Column("a.pdb-run", "loss"), Column("split.cif-run", "loss"));
  EXPECT_THAT(Predict("set.jsonl", "listed").out, HasSubstr("1 templates"));

  Write("mine.pdb", "ATOM");
  EXPECT_THAT(Predict("in/a.a3m", "mine.pdb"), FailsWith(2, "mine.pdb"));
  EXPECT_EQ(ReadText(folder() / "mine.pdb"), "ATOM");
  EXPECT_THAT(Predict("in", "one.cif"), FailsWith(2, "--to must be a folder"));
  Write("in/0.a3m", ">q\nARN\n>r\nAR\n");
  EXPECT_THAT(Predict("in", "some", 2), FailsWith(2, "1 of 3 proteins were not predicted"));
  EXPECT_TRUE(std::filesystem::exists(folder() / "some/a.cif"));
}

TEST_F(AlphaFoldTrainTest, PredictTakesOtherProgramsFilesAndSaysWhatItLeavesOut) {
  ASSERT_THAT(Run("out", 1, {"steps: 1"}), Succeeds());
  std::filesystem::create_directories(folder() / "in/a/msas");
  Write("in/a/msas/bfd.a3m", "#3\t1\n>q\nMKV\n");
  Write("in/a/msas/pdb_hits.sto", "# STOCKHOLM 1.0\nhit -KV\n//\n");
  Write("in/b.txt", ">q\nMKV\n");
  for (int twice = 0; twice < 2; ++twice) {
    EXPECT_THAT(Predict("in", "to/*/model.pdb").out,
                AllOf(HasSubstr("to/a/model.pdb: 3 residues"), HasSubstr("b.txt: skipped")));
  }
  Write("tagged.fa", ">q\nhhhMKV\n");
  Write("dimer.a3m", "#3\t2\n>q\nMKV\n");
  Write("set.jsonl", R"({"alignments": "tagged.fa"}
                        {"alignments": "dimer.a3m"}
                        {"alignments": "in/b.txt", "name": 7, "structure": "unread.cif"}
                        {"alignments": "in/b.txt", "name": "7abc/A"})");
  const Outcome listed = Predict("set.jsonl", "to");
  EXPECT_THAT(listed, FailsWith(2, "2 of 4 proteins were not predicted"));
  EXPECT_THAT(listed.out, AllOf(HasSubstr("The query has lower case"), HasSubstr("of a complex"),
                                HasSubstr("to/7.cif: 3"), HasSubstr("to/7abc_A.cif: 3")));

  ASSERT_THAT(Run("plain", 1, {"steps: 1 model { alphafold { aligned_error_weight: 0 } }"}),
              Succeeds());
  ASSERT_TRUE(std::filesystem::exists(folder() / "to/7.pae.json"));
  ASSERT_THAT(Trainer({"predict", "--out=plain", "--input=in/b.txt", "--to=to/7.cif"}), Succeeds());
  EXPECT_FALSE(std::filesystem::exists(folder() / "to/7.pae.json"));
}

TEST_F(AlphaFoldTrainTest, AStructureOfOnlyAlphaCarbonsHasNoFape) {
  std::string atoms;
  for (int i = 1; i <= 5; ++i) {
    absl::StrAppendFormat(
        &atoms, "ATOM  %5d  CA  GLY A%4d    %8.3f   0.000   0.000  1.00  0.00           C\n", i, i,
        3.8 * i);
  }
  Write("a.pdb", atoms);
  Write("a.a3m", ">q\nGGGGG\n");
  Write("set.jsonl", R"({"alignments": "a.a3m", "structure": "a.pdb"})");
  ASSERT_THAT(Run("out", 1, {"steps: 1 data { files: 'set.jsonl' }"}), Succeeds());
  EXPECT_THAT(Column("out", "distogram"), testing::SizeIs(1));
  EXPECT_THAT(Column("out", "backbone_fape"), testing::IsEmpty());
}

TEST_F(AlphaFoldTrainTest, TheLossWeighsItsTerms) {
  ASSERT_THAT(Run("out", 1, {kWide, R"pb(model {
                                           alphafold {
                                             evoformer { masked_msa_weight: 1 distogram_weight: 2 }
                                             backbone_fape_weight: 3
                                             side_chain_fape_weight: 4
                                             torsion_weight: 5
                                             plddt_weight: 6
                                             aligned_error_weight: 7
                                             resolved_weight: 8
                                             violation_weight: 9
                                           }
                                         })pb"}),
              Succeeds());
  double sum = 0;
  for (int weight = 0;
       const char* const term : {"masked_msa", "distogram", "backbone_fape", "side_chain_fape",
                                 "torsion", "plddt", "aligned_error", "resolved", "violation"}) {
    sum += ++weight * Column("out", term).at(0);
  }
  EXPECT_NEAR(Column("out", "loss")[0], sum, 1e-9);
}

TEST_F(AlphaFoldTrainTest, WhatDoesNotApplyIsRefused) {
  EXPECT_THAT(Run("out", 2, {"parallelism { pipeline { degree: 2 } }"}), FailsWith(2, "recycles"));
  EXPECT_THAT(Run("out", 1, {"data { alignments { reader_version: 1 } }"}),
              FailsWith(2, "reader_version"));
  EXPECT_THAT(Run("out", 1, {"optimizer { ema_decay: 1 }"}), FailsWith(2, "ema_decay"));
  ASSERT_THAT(Trainer({kTiny, "--out=out", "--ranks=1"}), Succeeds());
  EXPECT_THAT(Predict("a.a3m", "a.cif"), FailsWith(2, "predict"));
}

}  // namespace
}  // namespace tessera
