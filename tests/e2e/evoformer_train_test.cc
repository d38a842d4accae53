// The trainer on an Evoformer.
#include <ATen/ATen.h>

#include <array>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "models/evoformer/features.h"
#include "models/layers/loss.h"
#include "tests/support/soak.h"
#include "tests/support/test_data.h"
#include "tests/support/trainer_fixture.h"
#include "trainer/data/protein/protein_source.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::DoubleNear;
using testing::HasSubstr;
using testing::Pointwise;

class EvoformerTrainTest : public TrainerFixture {
 protected:
  Outcome Run(const std::string& out, int ranks, const std::vector<std::string>& sets,
              const std::string& command = "train") const {
    std::vector<std::string> flags = {command, "--config=" + Runfile("configs/evoformer.textproto"),
                                      "--out=" + out, absl::StrCat("--ranks=", ranks)};
    for (const std::string& set : sets) flags.push_back("--set=" + set);
    return Trainer(flags);
  }

  static std::string Degree(int axial) {
    return absl::StrCat("parallelism { axial { degree: ", axial, " } }");
  }
  static constexpr const char* kShort =
      "data { sequence_length: 9 alignments { sequences: 5 validation_draws: 3 } } steps: 4";
};

TEST_F(EvoformerTrainTest, TheShippedConfigLearnsBothTasksAndDrawsThem) {
  const Outcome outcome = Run("out", 2, {});
  ASSERT_THAT(outcome, Succeeds());
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("2 ranks as axial 2"), HasSubstr("a made-up protein")));
  // A column's profile gives ln 3, and a guess at the distance ln 64.
  EXPECT_LT(Column("out", "validation_masked_msa").back(), 0.5);
  EXPECT_LT(Column("out", "validation_distogram").back(), 1);
  EXPECT_THAT(ReadText(folder() / "out/pictures/contacts-300.png"), testing::StartsWith("\x89PNG"));
}

TEST_F(EvoformerTrainTest, ItVerifiesResumesAndEvaluatesOnOtherLayouts) {
  const std::string wide = "parallelism { data { param_dtype: FLOAT64 } }";
  const std::string mixed = "parallelism { tensor { degree: 2 } } recompute { every: 2 }";
  EXPECT_THAT(Run("checked", 8, {kShort, mixed}, "verify").out,
              AllOf(HasSubstr("FSDP 2, axial 2, tensor 2"), HasSubstr("agree within 1e-09")));
  EXPECT_THAT(Run("checked", 2, {"parallelism { data { param_dtype: BFLOAT16 } }"}, "verify"),
              Succeeds());
  ASSERT_THAT(Run("whole", 1, {kShort, wide, Degree(1)}), Succeeds());
  ASSERT_THAT(Run("out", 4, {kShort, wide, mixed, "steps: 2"}), Succeeds());
  ASSERT_THAT(Run("out", 3, {kShort, wide, Degree(3)}), Succeeds());
  for (const char* const key : {"masked_msa", "distogram", "grad_norm"}) {
    EXPECT_THAT(Column("out", key), Pointwise(DoubleNear(1e-10), Column("whole", key)));
  }
  const std::string picture = ReadText(folder() / "out/pictures/contacts-4.png");
  EXPECT_TRUE(picture == ReadText(folder() / "whole/pictures/contacts-4.png"));
  std::filesystem::remove_all(folder() / "out/pictures");
  EXPECT_THAT(Trainer({"eval", "--out=out"}).out,
              AllOf(HasSubstr("\ndistogram "), HasSubstr("\nvalidation loss ")));
  EXPECT_TRUE(picture == ReadText(folder() / "out/eval-pictures/contacts-4.png"));
  EXPECT_FALSE(std::filesystem::exists(folder() / "out/pictures"));
}

TEST_F(EvoformerTrainTest, TheLossWeighsItsTerms) {
  ASSERT_THAT(
      Run("out", 2, {kShort, "model { evoformer { masked_msa_weight: 2 distogram_weight: 0.5 } }"}),
      Succeeds());
  EXPECT_NEAR(Column("out", "loss")[0],
              2 * Column("out", "masked_msa")[0] + Column("out", "distogram")[0] / 2, 1e-6);
}

TEST_F(EvoformerTrainTest, RecomputationAndAxialRanksEachSaveMemory) {
  const auto bytes = [&](const std::string& out, int degree, const std::string& set) {
    EXPECT_THAT(Run(out, degree,
                    {"steps: 1 data { sequence_length: 64 alignments { validation_draws: 1 } }",
                     Degree(degree), set}),
                Succeeds());
    return Column(out, "activation_bytes").at(0);
  };
  const double plain = bytes("plain", 1, "");
  EXPECT_LT(bytes("split", 4, ""), 0.33 * plain);
  EXPECT_NEAR(bytes("half", 1, "recompute { every: 2 }") / plain, 0.55, 0.1);
  EXPECT_LT(bytes("named", 1, "recompute { stages: 'evoformer.*' }"), 0.25 * plain);
  EXPECT_EQ(Column("named", "grad_norm"), Column("plain", "grad_norm"));
}

TEST_F(EvoformerTrainTest, WhatDoesNotApplyIsRefused) {
  Write("alone.fasta", ">q\nARN\n");
  EXPECT_THAT(Run("out", 2, {"data { files: '*.fasta' }"}), FailsWith(2, "nothing to predict"));
  Write("ragged.a3m", ">q\nARN\n>a\nAR\n");
  EXPECT_THAT(Run("out", 2, {"data { files: '*.a3m' }"}),
              FailsWith(2, "data.files: ragged.a3m:4: This sequence has 2 columns"));
  EXPECT_THAT(
      Run("out", 3, {}),
      FailsWith(2, "parallelism.axial.degree is 2, which does not divide the job's 3 ranks"));
  EXPECT_THAT(Run("out", 2, {"data { pack: true }"}), FailsWith(2, "data.pack is for tokens"));
  Write("config.json", R"({"model_type": "llama"})");
  EXPECT_THAT(Run("out", 2, {"model { pretrained: '.' }"}), FailsWith(2, "use init.from"));
  EXPECT_THAT(Run("out", 2, {"recompute { stages: 'blocks.*' }"}),
              FailsWith(2, "matches none of the stages: input_embedder, evoformer.blocks.0"));
  EXPECT_THAT(Trainer({"--set=" + Degree(2)}), FailsWith(2, "a Llama has no grid to split"));
  EXPECT_THAT(Trainer({"--set=data { alignments { sequences: 3 } }"}),
              FailsWith(2, "is for an Evoformer"));
}

TEST_F(EvoformerTrainTest, RealFilesOfDifferentSizesTrainTogether) {
  TESSERA_SKIP_WITHOUT("protein");
  std::filesystem::create_directory_symlink(TestData("protein"), folder() / "protein");
  Write(
      "set.jsonl",
      R"({"alignments": ["protein/2q2k_A_uniprot_hits.sto", "protein/2q2k_A_bfd_uniclust_hits.a3m"], "structure": "protein/2q2k.cif", "chain": "A"})");
  ASSERT_THAT(Run("out", 4,
                  {"data { files: ['set.jsonl', 'protein/*.a3m'] validation_files: 'set.jsonl' "
                   "validate_on_training_files: true sequence_length: 72 global_batch_size: 3 "
                   "alignments { sequences: 8 "
                   "validation_draws: 1 } } steps: 20"}),
              Succeeds());
  EXPECT_LT(Column("out", "distogram").back(), Column("out", "distogram").front() - 0.5);
}

TEST_F(EvoformerTrainTest, OnHeldOutSequencesItBeatsTheProfileOfEachColumn) {
  TESSERA_SKIP_UNLESS_SOAKING();
  TESSERA_SKIP_WITHOUT("protein/deep_1024x73.a3m");
  // Every eighth distinct sequence is held out.
  const Alignment all = ReadMerged({TestData("protein/deep_1024x73.a3m")}).value();
  const int64_t columns = std::ssize(all[0].residues);
  std::array<std::string, 2> texts;
  const at::Tensor counts = at::full({columns, kGap + 1}, 0.1, at::kDouble);
  for (size_t i = 0; i < all.size(); ++i) {
    std::string record = ">\n";
    for (int64_t column = 0; column < columns; ++column) {
      record +=
          std::string(all[i].Deletions()[column], 'x') + kResidueLetters[all[i].residues[column]];
      if (i % 8 != 7) counts.accessor<double, 2>()[column][all[i].residues[column]] += 1;
    }
    texts[i % 8 == 7 ? 1 : 0] += record + "\n";
    if (i == 0) texts[1] = texts[0];
  }
  Write("train.a3m", texts[0]);
  Write("held-out.a3m", texts[1]);
  const Outcome outcome =
      Run("out", 2,
          {"data { files: 'train.a3m' validation_files: 'held-out.a3m' sequence_length: 73 "
           "global_batch_size: 1 alignments { validation_draws: 32 } } steps: 800"});
  ASSERT_THAT(outcome, Succeeds());

  // The profile of the training sequences, on the very residues that validation hid.
  const auto source = MakeProteinSource(
      OpenProteins({folder() / "held-out.a3m"}).value(),
      {{.sequences = 32, .residues = columns, .hidden_fraction = 0.15, .seed = 1}, /*draws=*/32});
  const at::Tensor targets = source->Read({0, 32})->at("msa_targets").flatten(0, 1);
  const at::Tensor logs = (counts / counts.sum(1, /*keepdim=*/true)).log().t();
  const auto profile = -logs.gather(0, targets.clamp_min(0))
                            .masked_select(targets.ne(kIgnoredTarget))
                            .mean()
                            .item<double>();
  const double loss = Column("out", "validation_masked_msa").back();
  std::cout << outcome.out << "Held-out loss " << loss << ", and " << profile
            << " for the profile\n";
  EXPECT_LE(loss, profile - 0.2);
}

}  // namespace
}  // namespace tessera
