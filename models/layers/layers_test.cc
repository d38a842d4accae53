#include <gmock/gmock.h>
#include <torch/torch.h>

#include <cmath>
#include <functional>
#include <memory>

#include "models/layers/attention.h"
#include "models/layers/embedding.h"
#include "models/layers/feed_forward.h"
#include "models/layers/linear.h"
#include "models/layers/loss.h"
#include "models/layers/norm.h"
#include "models/layers/rotary.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

using testing::HasSubstr;

// Gives every parameter, biases too, values that tell its elements apart.
void Fill(torch::nn::Module& module) {
  int seed = 10;
  for (const Parameter& parameter : ListParameters(module)) {
    const at::Tensor whole = Distinct(parameter.sharding.whole_shape(), ++seed) / 2;
    parameter.tensor.set_data(parameter.sharding.LocalPart(whole).clone());
  }
}

// Runs a layer that keeps the shape [3, 5, 6] on `ranks` and on one, for each way to hold it.
template <typename Make, typename Run>
void ExpectOneRanksResult(int ranks, const Make& make, const Run& run) {
  RunOnRanks(ranks, [&](World& world) {
    const std::vector<int64_t> shape = {3, 5, 6};
    const at::Tensor x = Distinct(shape).requires_grad_();
    const at::Tensor incoming = Distinct(shape, 1);
    const auto serial = make(Group());
    Fill(*serial);
    const at::Tensor y = run(*serial, x, Sharding(shape));
    y.backward(incoming);

    for (const Placement placement :
         {Placement::Replicated(), Placement::Split(0), Placement::Split(1)}) {
      const Sharding stream(shape, world.Everyone(), placement);
      const auto layer = make(world.Everyone());
      Fill(*layer);
      const at::Tensor local = stream.LocalPart(x).detach().requires_grad_();
      const at::Tensor output = run(*layer, local, stream);
      output.backward(stream.LocalPart(incoming));
      EXPECT_TRUE(Near(output, stream.LocalPart(y)));
      EXPECT_TRUE(Near(local.grad(), stream.LocalPart(x.grad())));
      for (const Parameter& parameter : ListParameters(*layer)) {
        const at::Tensor whole = serial->named_parameters()[parameter.name].grad();
        EXPECT_TRUE(Near(parameter.tensor.grad(), parameter.sharding.LocalPart(whole)))
            << parameter.name;
      }
    }
  });
}

const auto kForward = [](const auto& layer, const at::Tensor& x, const Sharding& stream) {
  return layer.forward(x, stream);
};

TEST(FeedForwardTest, MatchesOneRankWithUnevenAndEmptyShards) {
  for (const int ranks : {2, 4}) {
    ExpectOneRanksResult(
        ranks,
        [](const Group& group) {
          return std::make_shared<FeedForward>(6, 5, group, LinearOptions{.bias = true});
        },
        kForward);
  }
}

TEST(AttentionTest, MatchesOneRankHoweverTheKvHeadsFall) {
  for (const auto& [ranks, heads, kv_heads] :
       {std::tuple{2, 4, 2}, {4, 4, 2}, {2, 6, 3}, {4, 12, 3}, {3, 6, 1}, {3, 12, 4}}) {
    SCOPED_TRACE(testing::Message() << ranks << " ranks, " << heads << "/" << kv_heads << " heads");
    ExpectOneRanksResult(
        ranks,
        [&](const Group& group) {
          return std::make_shared<Attention>(AttentionSizes{6, heads, kv_heads, 4}, group,
                                             LinearOptions{.bias = true});
        },
        [](const Attention& layer, const at::Tensor& x, const Sharding& stream) {
          return layer.forward(x, stream, RotaryEmbedding(4, 100).For(5, x.options()));
        });
  }
}

TEST(NormTest, MatchesOneRank) {
  ExpectOneRanksResult(4, [](const Group&) { return std::make_shared<RmsNorm>(6); }, kForward);
  ExpectOneRanksResult(4, [](const Group&) { return std::make_shared<LayerNorm>(6); }, kForward);
}

TEST(NormTest, TheBiasGradientCountsEachTokenOnceInEveryLayout) {
  RunOnRanks(2, [](World& world) {
    const Sharding whole({4, 2}, world.Everyone(), Placement::Replicated());
    const Sharding split = whole.With(world.Everyone(), Placement::Split(0));
    const at::Tensor x = Distinct({4, 2});
    for (const auto& [from, to] : {std::pair{split, split}, {split, whole}, {whole, whole}}) {
      LayerNorm norm(2);
      InitializeParameters(norm, 1, at::kDouble);
      const at::Tensor y = norm.forward(from.LocalPart(x), from, to);
      EXPECT_TRUE(Near(y, to.LocalPart(at::layer_norm(x, {2}))));
      y.sum().backward();
      EXPECT_TRUE(Equal(norm.named_parameters()["bias"].grad(), Values({4, 4})));
    }
    RmsNorm norm(2);
    InitializeParameters(norm, 1, at::kDouble);
    const Sharding by_feature = whole.With(world.Everyone(), Placement::Split(1));
    EXPECT_THAT(ErrorOf([&] { norm.forward(by_feature.LocalPart(x), by_feature); }),
                HasSubstr("needs its last dim whole"));
  });
}

TEST(LinearTest, TheRowParallelBiasIsAddedOnce) {
  RunOnRanks(2, [](World& world) {
    const Group group = world.Everyone();
    const RowParallelLinear linear(4, 1, group, {.bias = true});
    linear.named_parameters()["weight"].set_data(at::ones({1, 2}, at::kDouble));
    const at::Tensor bias = linear.named_parameters()["bias"];
    bias.set_data(Values({10}));
    const at::Tensor x = group.LocalSlice(Values({1, 2, 3, 4}), 0);
    EXPECT_TRUE(Equal(linear.forward(x), Values({20})));
    linear.forward(x.expand({4, 2}), Sharding({4, 1}, group, Placement::Split(0))).sum().backward();
    EXPECT_TRUE(Equal(bias.grad(), Values({4})));
  });
}

TEST(LinearTest, SaysWhatToDoWhenItHasNoValues) {
  EXPECT_THAT(ErrorOf([] { ColumnParallelLinear(2, 2, Group()).forward(at::ones({2})); }),
              HasSubstr("Call InitializeParameters"));
}

TEST(EmbeddingTest, MatchesAtenWithAnEmptyShardAndRefusesOtherIds) {
  RunOnRanks(4, [](World& world) {
    VocabParallelEmbedding embedding(5, 3, world.Everyone());
    Fill(embedding);
    const Parameter weight = ListParameters(embedding)[0];
    const at::Tensor table = weight.sharding.Whole(weight.tensor).requires_grad_();
    const at::Tensor ids = at::tensor({4, 0, 2, 2, 3, 1}, at::kLong).view({2, 3});
    const at::Tensor y = embedding.forward(ids);
    const at::Tensor expected = at::embedding(table, ids);
    EXPECT_TRUE(Equal(y, expected));
    y.backward(Distinct(y.sizes()));
    expected.backward(Distinct(y.sizes()));
    EXPECT_TRUE(Near(weight.tensor.grad(), weight.sharding.LocalPart(table.grad())));
    EXPECT_THAT(ErrorOf([&] { embedding.forward(ids + 1); }), HasSubstr("outside the vocabulary"));
  });
}

TEST(CrossEntropyTest, AVocabularyThatDoesNotDivideAddsNoClass) {
  for (const int ranks : {2, 4}) {
    RunOnRanks(ranks, [](World& world) {
      const Group group = world.Everyone();
      for (const at::ScalarType dtype : {at::kDouble, at::kFloat}) {
        const at::Tensor logits = group.LocalSlice(at::zeros({5, 5}, dtype), 1).requires_grad_();
        const at::Tensor losses = VocabParallelCrossEntropy(logits, at::arange(5), 5, group);
        EXPECT_TRUE(Near(losses, at::full({5}, std::log(5)), 1e-6));
        losses.sum().backward();
        EXPECT_TRUE(Near(logits.grad(), group.LocalSlice(0.2 - at::eye(5), 1), 1e-6));
      }
    });
  }
}

TEST(CrossEntropyTest, MatchesAtenAndSkipsIgnoredTargets) {
  RunOnRanks(3, [](World& world) {
    const Group group = world.Everyone();
    const at::Tensor whole = (Distinct({4, 7}) * 30).requires_grad_();
    const at::Tensor targets = at::tensor({int64_t{6}, kIgnoredTarget, int64_t{0}, int64_t{3}});
    const at::Tensor expected = at::cross_entropy_loss(whole, targets, {}, at::Reduction::None);
    const at::Tensor logits = group.LocalSlice(whole, 1).detach().requires_grad_();
    const at::Tensor losses = VocabParallelCrossEntropy(logits, targets, 7, group);
    EXPECT_TRUE(Near(losses, expected));
    expected.backward(Distinct({4}));
    losses.backward(Distinct({4}));
    EXPECT_TRUE(Near(logits.grad(), group.LocalSlice(whole.grad(), 1)));
    EXPECT_THAT(ErrorOf([&] { VocabParallelCrossEntropy(logits, targets + 1, 7, group); }),
                HasSubstr("outside the vocabulary"));
  });
}

TEST(CrossEntropyTest, InChunksMatchesAten) {
  // The last of 4 ranks has no class.
  RunOnRanks(4, [](World& world) {
    const Group group = world.Everyone();
    const at::Tensor targets = at::arange(14).remainder(5).view({2, 7});
    targets[0][3] = kIgnoredTarget;
    for (const auto& [dtype, tolerance] :
         {std::pair{at::kDouble, 1e-12}, {at::kFloat, 1e-5}, {at::kBFloat16, 0.05}}) {
      const at::Tensor x = Distinct({2, 7, 3}).to(dtype).to(at::kDouble).requires_grad_();
      const at::Tensor weight = Distinct({5, 3}, 1).to(dtype).to(at::kDouble).requires_grad_();
      const at::Tensor expected =
          at::cross_entropy_loss(at::linear(x, weight).mT(), targets, {}, at::Reduction::None);
      (expected.sum() / 2).backward();
      const at::Tensor own_x = x.detach().to(dtype).requires_grad_();
      const at::Tensor own = group.LocalSlice(weight, 0).detach().to(dtype).requires_grad_();
      const auto [each, sum, hits, z_losses] =
          ChunkedCrossEntropy(own_x, own, targets, 5, group, /*chunk=*/4);
      (sum / 2).backward();
      group.AllReduce(own_x.grad());
      EXPECT_TRUE(Near(each, expected, tolerance));
      EXPECT_TRUE(Near(sum, expected.sum(), tolerance));
      EXPECT_TRUE(Near(own_x.grad(), x.grad(), tolerance));
      EXPECT_TRUE(Near(own.grad(), group.LocalSlice(weight.grad(), 0), tolerance));
    }
  });
}

TEST(RotaryTest, PositionsStayApartInBFloat16) {
  const at::Tensor x = Values({1, 0}).to(at::kBFloat16).expand({1, 258, 1, 2});
  RotaryEmbedding rotary(2, 10000);
  const auto& [cos, sin] = rotary.For(258, x.options());
  for (const Kernels kernels : {Kernels::kFast, Kernels::kAten}) {
    const at::Tensor y = ops::Rope(x, cos, sin, kernels);
    EXPECT_NEAR(y[0][256][0][0].item<double>(), -0.040, 0.001);
    EXPECT_NEAR(y[0][257][0][0].item<double>(), 0.819, 0.003);
  }
}

}  // namespace
}  // namespace tessera
