#include "autograd/axial.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "autograd/recompute.h"
#include "autograd/redistribute.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(AxialTest, GroupsAreOfConsecutiveRanks) {
  RunOnRanks(6, [](World& world) {
    const Axial axial = Axial::OfConsecutive(world, 3);
    const int first = world.rank() / 3 * 3;
    EXPECT_THAT(axial.group().world_ranks(), ElementsAre(first, first + 1, first + 2));
    EXPECT_EQ(axial.size(), 3);
    EXPECT_EQ(axial.rank(), world.rank() % 3);
    EXPECT_EQ(axial.group_index(), world.rank() / 3);
    EXPECT_THAT(ErrorOf([&] { Axial::OfConsecutive(world, 4); }), HasSubstr("Use 1, 2, 3 or 6"));
  });
}

TEST(AxialTest, TransposesMoveValuesAndGradientsOfAnySize) {
  for (const int ranks : {1, 2, 3, 4}) {
    RunOnRanks(ranks, [](World& world) {
      const Axial axial = Axial::OfConsecutive(world, world.size());
      const at::Tensor whole = Distinct({2, 5, 7, 3});
      const at::Tensor gradient = Distinct(whole.sizes(), 1);
      const Sharding rows = axial.ByRows(whole.sizes());
      const Sharding columns = axial.ByColumns(whole.sizes());
      const auto check = [&](const Sharding& from, const Sharding& to, const auto& move) {
        const at::Tensor x = from.LocalPart(whole).requires_grad_();
        const at::Tensor y = move(x);
        EXPECT_TRUE(Equal(y, to.LocalPart(whole)));
        y.backward(to.LocalPart(gradient));
        EXPECT_TRUE(Equal(x.grad(), from.LocalPart(gradient)));
        EXPECT_TRUE(Equal(move(from.LocalPart(whole.gt(0))), to.LocalPart(whole.gt(0))));
        const at::NoGradGuard no_grad;
        EXPECT_EQ(move(x).grad_fn(), nullptr);
      };
      check(rows, columns, [&](const at::Tensor& x) { return axial.RowToCol(x, 5); });
      check(columns, rows, [&](const at::Tensor& x) { return axial.ColToRow(x, 7); });
      check(rows, columns, [&](const at::Tensor& x) { return axial.StartRowToCol(x, 5).Wait(); });
      check(columns, rows, [&](const at::Tensor& x) { return axial.StartColToRow(x, 7).Wait(); });
    });
  }
}

// Rank 1 does not reach its transposes until rank 0 has done the work that is to overlap them.
TEST(AxialTest, AStartedTransposeOverlapsOtherWorkInBothDirections) {
  RunOnRanks(2, [](World& world) {
    const Axial axial = Axial::OfConsecutive(world, 2);
    const auto meet_if = [&](int rank, const at::Tensor& x) {
      const auto meet = [rank, everyone = world.Everyone()] {
        if (everyone.rank() == rank) everyone.Barrier();
      };
      meet();
      return Differentiable("Meet", {x}, {x.detach()}, {}, [meet](const Backward& in) {
        meet();
        return in.grads;
      })[0];
    };
    const at::Tensor x = Distinct({1, 2, 1}, world.rank()).requires_grad_();
    const at::Tensor other = Values({1}).requires_grad_();
    if (world.rank() == 1) world.Everyone().Barrier();
    Pending pending = axial.StartRowToCol(x, 2);
    const at::Tensor meanwhile = meet_if(0, other);
    const at::Tensor loss = pending.Wait().sum() * 3 + meanwhile.sum();
    if (world.rank() == 1) world.Everyone().Barrier();
    loss.backward();
    EXPECT_TRUE(Equal(x.grad(), at::full_like(x, 3)));
    EXPECT_THAT(ErrorOf([&] { pending.Wait(); }), HasSubstr("waited for already"));
  });
}

TEST(AxialTest, ItsCollectivesHaveTheirOwnBackwards) {
  RunOnRanks(2, [](World& world) {
    const Axial axial = Axial::OfConsecutive(world, 2);
    const double own = world.rank() + 1;
    const auto check = [&](const auto& move, const std::vector<double>& input,
                           const std::vector<double>& output, const std::vector<double>& gradient) {
      const at::Tensor x = Values(input).requires_grad_();
      const at::Tensor y = move(x);
      EXPECT_TRUE(Equal(y, Values(output)));
      (y.sum() * own).backward();
      EXPECT_TRUE(Equal(x.grad(), Values(gradient)));
    };
    check([&](const at::Tensor& x) { return axial.Scatter(x, 0); }, {10, 20}, {10 * own}, {1, 2});
    check([&](const at::Tensor& x) { return axial.Gather(x, 0, 2); }, {own}, {1, 2}, {own});
    check([&](const at::Tensor& x) { return axial.GatherPartial(x, 0, 2); }, {own}, {1, 2}, {3});
    check([&](const at::Tensor& x) { return axial.Copy(x); }, {5}, {5}, {3});
    check([&](const at::Tensor& x) { return axial.Reduce(x); }, {own}, {3}, {own});
    check([&](const at::Tensor& x) { return axial.Broadcast(x, 1); }, {own}, {2}, {3 * (own - 1)});
    check([&](const at::Tensor& x) { return axial.Off().Reduce(x); }, {own}, {own}, {own});
  });
}

TEST(AxialTest, RegionsTurnItOffAndOnInBackwardAndUnderRecomputation) {
  const auto run = [](const Axial& axial, bool recompute) {
    const at::Tensor whole = Distinct({5, 3, 2}).requires_grad_();
    const at::Tensor weight = Distinct({2}, 1).requires_grad_();
    // It mixes the rows, and so is right only if it transposes for as many ranks as split them.
    const Axial::Region layer = [=](const at::Tensor& x, const Axial& now) {
      const at::Tensor mixed = now.RowToCol(x, 5).cumsum(Axial::kRows).sin();
      return now.ColToRow(mixed * AlignWith(weight, now.ByColumns({5, 3, 2})), 3);
    };
    const auto model = [=](const Tensors& x) {
      const at::Tensor y = axial.WhileOff(
          layer(x[0], axial), Axial::kRows, 5, [=](const at::Tensor& all, const Axial& off) {
            EXPECT_EQ(off.size(), 1);
            return layer(off.WhileOn(layer(all, off), Axial::kRows, layer), off);
          });
      return Tensors{layer(y, axial)};
    };
    const Tensors x = {axial.Scatter(whole, Axial::kRows)};
    const at::Tensor y =
        axial.Gather((recompute ? Recompute(model, x, {weight}) : model(x))[0], Axial::kRows, 5);
    y.backward(Distinct(y.sizes(), 2));
    return at::cat({y.detach().flatten(), whole.grad().flatten(), weight.grad()});
  };
  RunOnRanks(4, [&](World& world) {
    const Axial axial = Axial::OfConsecutive(world, 4);
    for (const bool recompute : {false, true}) {
      EXPECT_TRUE(Near(run(axial, recompute), run({}, false)));
    }
  });
}

}  // namespace
}  // namespace tessera
