#include "autograd/collectives.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <functional>
#include <vector>

#include "tests/support/ranks.h"

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;
using Shape = std::vector<int64_t>;

// Whether the ranks hold one tensor between them or one each.
enum class Ranks : uint8_t { kShare, kDiffer };

struct Case {
  std::function<at::Tensor(const at::Tensor&)> collective;
  // Rank r's output from all ranks' inputs, in plain ATen.
  std::function<at::Tensor(const Tensors&, int r)> serial;
  std::function<Shape(int r)> input_shape;
  Ranks inputs;
  Ranks outputs;
};

// A tensor that is not contiguous.
at::Tensor Strided(const Shape& shape, int seed) {
  Shape wider = shape;
  wider.push_back(2);
  return Distinct(wider, seed).select(-1, 1);
}

void ExpectSerial(const Case& test, const Group& group) {
  const auto number = [](Ranks ranks, int r) { return ranks == Ranks::kShare ? 0 : r; };
  Tensors inputs;
  for (int r = 0; r < group.size(); ++r) {
    const bool first = number(test.inputs, r) == r;
    inputs.push_back(first ? Strided(test.input_shape(r), r).requires_grad_() : inputs[0]);
  }
  at::Tensor loss = inputs[group.rank()].sum() * 0;
  for (int r = 0; r <= number(test.outputs, group.size() - 1); ++r) {
    const at::Tensor output = test.serial(inputs, r);
    loss = loss + (output * Strided(output.sizes().vec(), 100 + r)).sum();
  }
  loss.backward();

  const at::Tensor& reference = inputs[group.rank()];
  const at::Tensor x =
      Strided(reference.sizes().vec(), number(test.inputs, group.rank())).requires_grad_();
  const at::Tensor y = test.collective(x);
  EXPECT_TRUE(Near(y, test.serial(inputs, group.rank())));
  const at::Tensor incoming = Strided(y.sizes().vec(), 100 + number(test.outputs, group.rank()));
  const at::Tensor incoming_before = incoming.clone();
  y.backward(incoming);
  EXPECT_TRUE(Near(x.grad(), reference.grad()));
  EXPECT_TRUE(Equal(x, reference));
  EXPECT_TRUE(Equal(incoming, incoming_before));

  test.collective(x).sum().backward();  // Its gradient is one number, expanded.
}

class CollectivesTest : public testing::TestWithParam<int> {};

TEST_P(CollectivesTest, EachMatchesTheSerialGradientOnEveryDim) {
  RunOnRanks(GetParam(), [](World& world) {
    const Group group = world.Everyone();
    const Shape shape = {5, 2, 7};  // Four ranks get empty slices of the first two.
    const auto whole = [&](int) { return Shape(shape); };
    const auto sum = [](const Tensors& x, int) { return at::stack(x).sum(0); };
    const auto slice = [&](const at::Tensor& x, int64_t dim, int r) {
      const Range range = SplitRange(x.size(dim), group.size(), r);
      return x.narrow(dim, range.begin, range.size());
    };
    using enum Ranks;

    ExpectSerial({[&](const at::Tensor& x) { return Copy(x, group); },
                  [](const Tensors& x, int) { return x[0]; }, whole, kShare, kDiffer},
                 group);
    ExpectSerial(
        {[&](const at::Tensor& x) { return Reduce(x, group); }, sum, whole, kDiffer, kShare},
        group);
    for (int root = 0; root < group.size(); ++root) {
      ExpectSerial({[&](const at::Tensor& x) { return Broadcast(x, root, group); },
                    [&](const Tensors& x, int) { return x[root]; }, whole, kDiffer, kDiffer},
                   group);
    }
    for (const int64_t dim : {0, 1, 2, -1, -3}) {
      SCOPED_TRACE(dim);
      const int64_t size = shape[(dim + 3) % 3];
      const auto part = [&](int r) { return slice(at::empty(shape), dim, r).sizes().vec(); };
      const auto join = [&](const Tensors& x, int) { return at::cat(x, dim); };
      ExpectSerial(
          {[&](const at::Tensor& x) { return Scatter(x, dim, group); },
           [&](const Tensors& x, int r) { return slice(x[0], dim, r); }, whole, kShare, kDiffer},
          group);
      ExpectSerial({[&](const at::Tensor& x) { return Gather(x, dim, size, group); }, join, part,
                    kDiffer, kShare},
                   group);
      ExpectSerial({[&](const at::Tensor& x) { return GatherPartial(x, dim, size, group); }, join,
                    part, kDiffer, kDiffer},
                   group);
      ExpectSerial({[&](const at::Tensor& x) { return ReduceScatter(x, dim, group); },
                    [&](const Tensors& x, int r) { return slice(sum(x, r), dim, r); }, whole,
                    kDiffer, kDiffer},
                   group);
      for (const int64_t to : {0, -2, 2}) {
        ExpectSerial({[&](const at::Tensor& x) { return AllToAll(x, dim, size, to, group); },
                      [&](const Tensors& x, int r) { return slice(join(x, r), to, r); }, part,
                      kDiffer, kDiffer},
                     group);
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Sizes, CollectivesTest, testing::Values(1, 2, 3, 4));

TEST(GatherTest, OneBackwardSumsAndTheOtherSlices) {
  RunOnRanks(2, [](World& world) {
    const double weight = world.rank() + 1;
    const at::Tensor summed = Values({7}).requires_grad_();
    const at::Tensor sliced = Values({7}).requires_grad_();
    (weight * GatherPartial(summed, 0, 2, world.Everyone()).sum()).backward();
    (weight * Gather(sliced, 0, 2, world.Everyone()).sum()).backward();
    EXPECT_TRUE(Equal(summed.grad(), Values({3})));
    EXPECT_TRUE(Equal(sliced.grad(), Values({weight})));
  });
}

TEST(GatherTest, AnUnevenSequenceComesBackAsItWasSplit) {
  RunOnRanks(2, [](World& world) {
    const bool first = world.rank() == 0;
    const at::Tensor x = (first ? Values({1, 2}) : Values({3})).requires_grad_();
    const at::Tensor whole = Gather(x, 0, 3, world.Everyone());
    EXPECT_TRUE(Equal(whole, Values({1, 2, 3})));
    whole.backward(Values({10, 20, 30}));
    EXPECT_TRUE(Equal(x.grad(), first ? Values({10, 20}) : Values({30})));
  });
}

TEST(GatherTest, AWrongSizeIsAnErrorOnOneRankToo) {
  EXPECT_THAT(ErrorOf([] { Gather(Values({1, 2}), 0, 3, Group()); }),
              testing::HasSubstr("should hold 3 of the 3"));
}

}  // namespace
}  // namespace tessera
