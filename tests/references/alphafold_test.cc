// AlphaFold's features, atoms, losses and gradients against what DeepMind's code computed. That
// code keeps its features and its tables of atoms in float32, which limits the agreement.
#include "models/alphafold/alphafold.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "autograd/differentiable.h"
#include "base/files.h"
#include "models/alphafold/features.h"
#include "tests/support/ranks.h"
#include "tests/support/test_data.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/data/protein/samples.h"

namespace tessera {
namespace {

constexpr int64_t kPasses = 3;

// write.py has these sizes too.
AlphaFoldOptions Sizes() {
  return {
      .evoformer = {.blocks = 2,
                    .msa_dim = 8,
                    .pair_dim = 6,
                    .single_dim = 10,
                    .msa_heads = 2,
                    .msa_head_dim = 4,
                    .pair_heads = 2,
                    .pair_head_dim = 3,
                    .multiplication_dim = 4,
                    .outer_product_dim = 3,
                    .transition_factor = 2,
                    .msa_dropout = 0,
                    .pair_dropout = 0,
                    .masked_msa_weight = 2,
                    .distogram_weight = 0.3},
      .extra_msa = {.blocks = 2, .dim = 4, .heads = 2, .head_dim = 2},
      .template_stack = {.blocks = 2, .dim = 4, .heads = 2, .head_dim = 2, .transition_factor = 1},
      .structure = {.layers = 3,
                    .heads = 2,
                    .head_dim = 3,
                    .query_points = 2,
                    .value_points = 3,
                    .angle_dim = 6,
                    .dropout = 0},
      .plddt_dim = 7,
      .recycles = kPasses - 1,
      .unclamped_share = 0,
      .violation_weight = 1};
}

using ByName = std::map<std::string, double>;

double Largest(const ByName& errors) { return std::ranges::max(std::views::values(errors)); }

auto AllBelow(double bound) { return testing::Each(testing::Pair(testing::_, testing::Lt(bound))); }

class AlphaFoldReferenceTest : public testing::Test {
 protected:
  at::Tensor Stored(const std::string& name) const { return file_.ReadWhole(name).value(); }

  std::vector<int64_t> Draws(const std::string& name, int64_t pass) const {
    const at::Tensor numbers = Stored("draws." + name)[pass];
    return {numbers.data_ptr<int64_t>(), numbers.data_ptr<int64_t>() + numbers.numel()};
  }

  // A crop of 2Q2K's chain A. Its templates are chain B, and chain A out of register.
  Batch Sample() const {
    const std::string real =
        ReadFileWhole(TestData("protein/2q2k_A_bfd_uniclust_hits.a3m"), 1 << 20).value();
    const std::string joined = testing::TempDir() + "joined.a3m";
    std::ofstream(joined) << real << ReadFileWhole("tests/references/mutants.a3m", 1 << 20).value();
    Protein protein{ReadAlignment(joined).value()};
    const std::string letters = real.substr(real.find('\n') + 1, 70);
    const std::string shifted =
        absl::StrCat(absl::AsciiStrToLower(letters.substr(0, 3)), letters.substr(3, 40),
                     absl::AsciiStrToLower(letters.substr(43, 2)), "--", letters.substr(45), "---");
    const std::string& query = protein.alignment[0].residues;
    const std::string file = TestData("protein/2q2k.cif");
    protein.structure = ReadChain({file, "A"}, query, {.all_atoms = true}).value();
    protein.templates = {ReadTemplate({file, "B"}, query, "").value(),
                         ReadTemplate({file, "A"}, query, shifted).value()};
    AlphaFoldDraws draws{.crop_start = 18, .templates = {0, 1}};
    for (int64_t pass = 0; pass < kPasses; ++pass) {
      draws.passes.push_back({Draws("deleted_blocks", pass), Draws("order", pass),
                              Stored("draws.masking")[pass], Stored("draws.replacement")[pass]});
    }
    const SampleOptions options{
        .sequences = 5,
        .residues = 40,
        .hidden_fraction = 0.15,
        .alphafold = {{.passes = kPasses, .extra_sequences = 9, .templates = 3}}};
    Batch batch = BlankBatch(1, options);
    FillAlphaFoldSample(protein, draws, options, SampleOf(batch, 0));
    return batch;
  }

  std::shared_ptr<Model> Load(const AlphaFoldOptions& options, at::ScalarType dtype,
                              Kernels kernels) const {
    std::shared_ptr<Model> model = MakeAlphaFold(options, {.kernels = kernels}).value();
    const std::vector<Parameter> parameters = ListParameters(*model);
    EXPECT_EQ(std::ssize(parameters), std::ranges::count_if(file_.tensors, [](const auto& tensor) {
                return tensor.first.starts_with("weight.");
              }));
    for (const Parameter& parameter : parameters) {
      parameter.tensor.set_data(Stored("weight." + parameter.name).to(dtype));
    }
    return model;
  }

  static Stage::Output Run(Model& model, const Batch& batch, int64_t passes) {
    Stage::Output output;
    for (int64_t pass = 0; pass < passes; ++pass) {
      const MicroBatch micro{.tensors = batch, .pass = pass, .is_last_pass = pass == passes - 1};
      const at::AutoGradMode gradients(micro.is_last_pass);
      for (const Stage& stage : model.Stages()) output = stage.run(output.activations, micro);
    }
    return output;
  }

  // Relative to the largest stored value, or to `floor` if that is more.
  double ErrorOf(const at::Tensor& actual, const std::string& name, double floor = 0) const {
    const at::Tensor wanted = Stored(name);
    EXPECT_EQ(actual.sizes(), wanted.sizes()) << name;
    return (actual - wanted).abs().max().item<double>() /
           std::max(wanted.abs().max().item<double>(), floor);
  }

  struct Errors {
    ByName values;  // Of the losses, the atoms, and all gradients together.
    ByName gradients;
  };

  Errors ErrorsIn(at::ScalarType dtype, Kernels kernels) const {
    Errors errors;
    const auto check = [&](const at::Tensor& actual, const std::string& name) {
      errors.values[name] = ErrorOf(actual, name);
    };
    Batch batch = Sample();
    const std::shared_ptr<Model> model = Load(Sizes(), dtype, kernels);
    const Stage::Output output = Run(*model, batch, kPasses);
    Tensors terms;
    for (const LossTerm& term : model->LossTerms()) {
      if (term.weight == 0) continue;
      const at::Tensor loss = output.loss_sums.at(term.name) / term.count(batch);
      check(loss, "loss." + term.name);
      terms.push_back(term.weight * loss.to(at::kDouble));
    }
    const at::Tensor total = at::stack(terms).sum();
    check(total, "loss.total");
    total.backward();
    Tensors ours;
    Tensors theirs;
    for (const Parameter& parameter : ListParameters(*model)) {
      const std::string name = "gradient." + parameter.name;
      ours.push_back(parameter.tensor.grad().flatten());
      theirs.push_back(Stored(name).flatten());
      // A bias that is added to all of a softmax's inputs has a gradient of 0.
      const bool is_zero = theirs.back().abs().max().item<double>() < 1e-12;
      errors.gradients[name] = ErrorOf(parameter.tensor.grad(), name, is_zero ? 1e-2 : 0);
    }
    errors.values["gradients"] =
        ((at::cat(ours) - at::cat(theirs)).norm() / at::cat(theirs).norm()).item<double>();

    AlphaFoldOptions unclamped = Sizes();
    unclamped.unclamped_share = 1;
    check(Run(*Load(unclamped, dtype, kernels), batch, kPasses).loss_sums.at("backbone_fape"),
          "loss.unclamped");
    batch.erase("atoms");
    const at::Tensor atoms =
        PredictedStructure::Unpack(Run(*model, batch, kPasses).prediction[0]).atoms;
    check(atoms * Stored("atoms").ne(0), "atoms");
    std::cout << "The largest relative errors in " << dtype << ": " << Largest(errors.values)
              << ", and of one gradient " << Largest(errors.gradients) << "\n";
    return errors;
  }

 private:
  StoredTensors file_ = OpenSafetensors("tests/references/alphafold.safetensors").value();
};

TEST_F(AlphaFoldReferenceTest, TheFeaturesOfEveryPassMatch) {
  TESSERA_SKIP_WITHOUT("protein");
  Batch sample = SampleOf(Sample(), 0);
  EXPECT_FALSE(sample.at("extra_mask").all().item<bool>());
  sample.at("extra_msa") *= sample.at("extra_mask");
  for (const std::string name :
       {"msa", "deletions", "msa_mask", "msa_targets", "cluster_profile", "cluster_deletions",
        "extra_msa", "extra_deletions", "extra_mask"}) {
    EXPECT_LT(ErrorOf(sample.at(name).to(at::kDouble), "feature." + name), 1e-6) << name;
  }
}

TEST_F(AlphaFoldReferenceTest, TheAtomsEachLossAndEachGradientMatch) {
  TESSERA_SKIP_WITHOUT("protein");
  for (const Kernels kernels : {Kernels::kAten, Kernels::kFast}) {
    const Errors errors = ErrorsIn(at::kDouble, kernels);
    EXPECT_THAT(errors.values, AllBelow(1e-5));
    EXPECT_THAT(errors.gradients, AllBelow(1e-5));
  }
}

// Rounding alone moves a few of this small model's gradients by 1e-4, so each is held to ATen's.
TEST_F(AlphaFoldReferenceTest, InFloat32TheKernelsAreAboutAsNearAsAten) {
  TESSERA_SKIP_WITHOUT("protein");
  const Errors plain = ErrorsIn(at::kFloat, Kernels::kAten);
  const Errors fast = ErrorsIn(at::kFloat, Kernels::kFast);
  EXPECT_THAT(plain.values, AllBelow(1e-4));
  EXPECT_THAT(fast.values, AllBelow(1e-4));
  EXPECT_THAT(fast.gradients, AllBelow(3 * Largest(plain.gradients)));
}

TEST_F(AlphaFoldReferenceTest, APredictionOfEveryAminoAcidMatches) {
  std::string query;
  for (char residue = 0; residue < 20; ++residue) query += residue;
  const SampleOptions options{.residues = 20, .alphafold = {{.passes = 2, .has_targets = false}}};
  const Batch batch = BlankBatch(1, options);
  FillSample({{{query}}}, 0, options, SampleOf(batch, 0));
  const auto [atoms, plddt, aligned_error, tm_score] = PredictedStructure::Unpack(
      Run(*Load(Sizes(), at::kDouble, Kernels::kFast), batch, 2).prediction[0]);
  EXPECT_LT(ErrorOf(atoms * Stored("prediction.atoms").ne(0), "prediction.atoms"), 1e-5);
  EXPECT_LT(ErrorOf(plddt, "prediction.plddt"), 1e-5);
  EXPECT_LT(ErrorOf(aligned_error, "prediction.aligned_error"), 1e-5);
  EXPECT_LT(ErrorOf(tm_score, "prediction.tm_score"), 1e-5);
}

}  // namespace
}  // namespace tessera
