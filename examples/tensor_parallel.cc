// Splits an MLP's hidden features over three ranks. It takes one collective each way.
#include <torch/types.h>
#include <torch/utils.h>

#include <iostream>

#include "autograd/collectives.h"
#include "parallel/launcher.h"
#include "parallel/world.h"

// `up` is [this rank's hidden features, dim], and `down` is [dim, the same].
torch::Tensor Mlp(torch::Tensor x, const torch::Tensor& up, const torch::Tensor& down,
                  const tessera::Group& group) {
  // Each rank will use x for other features, so backward has to sum their gradients of it.
  x = tessera::Copy(x, group);
  const torch::Tensor hidden = torch::gelu(torch::linear(x, up));
  // Each rank now has one term of the result.
  return tessera::Reduce(torch::linear(hidden, down), group);
}

// The gradients of the input and of this rank's part of `up`.
std::pair<torch::Tensor, torch::Tensor> Gradients(const tessera::Group& group) {
  torch::manual_seed(1);
  const torch::Tensor x = torch::randn({4, 8}, torch::kDouble).requires_grad_();
  // The 10 hidden features need not divide.
  const torch::Tensor up =
      group.LocalSlice(torch::randn({10, 8}, torch::kDouble), 0).requires_grad_();
  const torch::Tensor down = group.LocalSlice(torch::randn({8, 10}, torch::kDouble), 1);
  Mlp(x, up, down, group).square().sum().backward();
  return {x.grad(), up.grad()};
}

int RankMain(const tessera::Rendezvous& place) {
  tessera::World world = tessera::World::Join(place).value();
  const tessera::Group group = world.Everyone();
  const auto [x, up] = Gradients(group);
  world.Leave();

  // In a group of one rank the collectives do nothing, so the serial model is the same code.
  const auto [serial_x, serial_up] = Gradients(tessera::Group());
  const bool is_same = x.allclose(serial_x) && up.allclose(group.LocalSlice(serial_up, 0));
  std::cout << "Rank " << world.rank() << " has " << up.size(0) << " hidden features, and "
            << (is_same ? "the serial" : "WRONG") << " gradients.\n";
  return is_same ? 0 : 1;
}

int main() { return tessera::LaunchLocalRanks(3, RankMain).exit_status; }
