#include "models/evoformer/evoformer.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "models/evoformer/features.h"
#include "models/layers/loss.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

constexpr EvoformerOptions kSmall{.blocks = 2,
                                  .msa_dim = 8,
                                  .pair_dim = 6,
                                  .single_dim = 2,
                                  .msa_heads = 2,
                                  .msa_head_dim = 3,
                                  .pair_heads = 2,
                                  .pair_head_dim = 2,
                                  .multiplication_dim = 4,
                                  .outer_product_dim = 2};

at::Tensor Ids(at::IntArrayRef shape, int64_t count, int seed) {
  return (Distinct(shape, seed).abs() * 1000).to(at::kLong) % count;
}

// 3 sequences of 5 residues, in a grid of this size whose padding holds anything.
Batch Padded(int64_t sequences, int64_t residues) {
  const auto pad = [](const at::Tensor& inner, const at::Tensor& outer) {
    outer.narrow(1, 0, inner.size(1)).narrow(2, 0, inner.size(2)).copy_(inner);
    return outer;
  };
  const std::vector<int64_t> grid = {1, sequences, residues};
  return {{"msa", pad(Ids({1, 3, 5}, kMsaClasses, 1), Ids(grid, kMsaClasses, 2))},
          {"deletions", pad(Ids({1, 3, 5}, 3, 3), Ids(grid, 9, 4))},
          {"msa_mask", pad(at::ones({1, 3, 5}), at::zeros(grid, at::kBool))},
          {"msa_targets", pad(Ids({1, 3, 5}, kGap, 5), at::full(grid, kIgnoredTarget, at::kLong))},
          {"distance_bins", pad(Ids({1, 5, 5}, kDistanceBins, 6),
                                at::full({1, residues, residues}, kIgnoredTarget, at::kLong))}};
}

Stage::Output RunAll(Model& model, const MicroBatch& batch) {
  Stage::Output output;
  for (const Stage& stage : model.Stages()) output = stage.run(output.activations, batch);
  return output;
}

// The losses, and then all gradients.
at::Tensor Outcome(const Batch& batch, const EvoformerOptions& options, bool training) {
  const std::shared_ptr<Model> model = MakeEvoformer(options).value();
  InitializeParameters(*model, 1, Here());
  model->train(training);
  const Stage::Output output = RunAll(*model, {batch});
  const at::Tensor losses =
      at::stack({output.loss_sums.at("masked_msa"), output.loss_sums.at("distogram")});
  losses.sum().backward();
  std::vector<at::Tensor> all = {losses.detach()};
  for (const at::Tensor& parameter : model->parameters()) {
    if (parameter.requires_grad()) all.push_back(parameter.grad().flatten());
  }
  return at::cat(all);
}

TEST(EvoformerTest, PaddingReachesNoLossAndNoGradient) {
  EXPECT_TRUE(
      Near(Outcome(Padded(4, 9), kSmall, false), Outcome(Padded(3, 5), kSmall, false), 1e-10));
}

TEST(EvoformerTest, EachDropoutActsInTrainingOnly) {
  EvoformerOptions none = kSmall;
  none.msa_dropout = none.pair_dropout = 0;
  const at::Tensor plain = Outcome(Padded(3, 5), none, true);
  for (double EvoformerOptions::* const dropout :
       {&EvoformerOptions::msa_dropout, &EvoformerOptions::pair_dropout}) {
    EvoformerOptions one = none;
    one.*dropout = 0.2;
    EXPECT_TRUE(Equal(Outcome(Padded(3, 5), one, false), plain));
    EXPECT_FALSE(Near(Outcome(Padded(3, 5), one, true), plain, 1e-6));
  }
}

TEST(EvoformerTest, ThePictureIsSymmetricAndLeavesPaddingOut) {
  const std::shared_ptr<Model> model = MakeEvoformer(kSmall).value();
  InitializeParameters(*model, 1, Here());
  const Batch batch = Padded(4, 9);
  const at::Tensor picture =
      RunAll(*model, {.tensors = batch, .wants_pictures = true}).pictures.at("contacts");
  ASSERT_THAT(picture.sizes(), testing::ElementsAre(5, 11));
  EXPECT_TRUE(Equal(picture.narrow(1, 0, 5), picture.narrow(1, 0, 5).t()));
  EXPECT_TRUE(Equal(picture.narrow(1, 6, 5).eq(0),
                    batch.at("distance_bins")[0].narrow(0, 0, 5).narrow(1, 0, 5).lt(kContactBins)));
}

TEST(EvoformerTest, BadOptionsNameTheirFix) {
  EXPECT_THAT(EvoformerOptions().Check(8).message(),
              testing::HasSubstr(
                  "evoformer.pair_heads (4) is not a multiple of it.\nUse a degree of 1, 2 or 4."));
  EXPECT_THAT(MakeEvoformer({.pair_dim = 0}).status().message(),
              testing::HasSubstr("evoformer.pair_dim is 0"));
  EXPECT_THAT(MakeEvoformer({.pair_dropout = 1}).status().message(),
              testing::HasSubstr("evoformer.pair_dropout is 1"));
}

}  // namespace
}  // namespace tessera
