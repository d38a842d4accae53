// The Evoformer's stack against what DeepMind's code computed.
#include <ATen/ATen.h>

#include <algorithm>
#include <iostream>
#include <memory>
#include <string>

#include "models/evoformer/stack.h"
#include "tests/support/ranks.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

// Of the outputs and of all gradients.
double LargestError(const StoredTensors& file, const ModelLayout& layout) {
  const auto stored = [&](const std::string& name) { return file.ReadWhole(name).value(); };
  const auto stack = std::make_shared<EvoformerStack>(EvoformerOptions{.blocks = 2,
                                                                       .msa_dim = 8,
                                                                       .pair_dim = 6,
                                                                       .single_dim = 10,
                                                                       .msa_heads = 4,
                                                                       .msa_head_dim = 3,
                                                                       .pair_heads = 2,
                                                                       .pair_head_dim = 5,
                                                                       .multiplication_dim = 4,
                                                                       .outer_product_dim = 3,
                                                                       .transition_factor = 2},
                                                      layout);
  stack->eval();
  const std::vector<Parameter> parameters = ListParameters(*stack);
  EXPECT_EQ(std::ssize(parameters), std::ranges::count_if(file.tensors, [](const auto& tensor) {
              return tensor.first.starts_with("weight.");
            }));
  for (const Parameter& parameter : parameters) {
    parameter.tensor.set_data(
        parameter.sharding.LocalPart(stored("weight." + parameter.name)).contiguous());
  }

  const MsaAndPair inputs{stored("input.msa").requires_grad_(),
                          stored("input.pair").requires_grad_()};
  const MsaAndPair masks{stored("input.msa_mask"), stored("input.pair_mask")};
  auto [msa, pair, single] = stack->forward(inputs, masks, {});
  msa = msa * masks.msa.unsqueeze(-1);
  pair = pair * masks.pair.unsqueeze(-1);
  single = single * masks.msa.select(1, 0).unsqueeze(-1);
  ((msa * stored("cotangent.msa")).sum() + (pair * stored("cotangent.pair")).sum() +
   (single * stored("cotangent.single")).sum())
      .backward();

  double largest = 0;
  const auto check = [&](const std::string& name, const at::Tensor& actual) {
    EXPECT_TRUE(Near(actual, stored(name), 1e-9)) << name;
    largest = std::max(largest, (actual - stored(name)).abs().max().item<double>());
  };
  check("output.msa", msa);
  check("output.pair", pair);
  check("output.single", single);
  check("grad.input.msa", inputs.msa.grad());
  check("grad.input.pair", inputs.pair.grad());
  for (const Parameter& parameter : parameters) {
    check("grad.weight." + parameter.name, parameter.sharding.Whole(parameter.tensor.grad()));
  }
  return largest;
}

TEST(EvoformerReferenceTest, OutputsAndEveryGradientMatchOnEveryLayout) {
  const StoredTensors file = OpenSafetensors("tests/references/evoformer.safetensors").value();
  for (const auto& [axial, tensor] : {std::pair{1, 1}, {2, 1}, {3, 1}, {4, 1}, {1, 2}, {3, 2}}) {
    RunOnRanks(axial * tensor, [&](World& world) {
      const Layout layout =
          Layout::Create({.tensor_degree = tensor, .axial_degree = axial}, world.size()).value();
      const Group group = world.GroupAlong(layout.mesh(), {Layout::kTensor});
      const Axial on = Axial::Of(world, layout);
      const double error = std::max({LargestError(file, {group, true, Kernels::kFast, on}),
                                     LargestError(file, {group, false, Kernels::kAten, on}),
                                     LargestError(file, {group, true, Kernels::kFast, on.Off()})});
      if (world.rank() == 0) std::cout << layout.ToString() << ": " << error << "\n";
    });
  }
}

}  // namespace
}  // namespace tessera
