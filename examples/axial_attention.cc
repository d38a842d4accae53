// Attention along the rows of an image and then along its columns, with the image split over four
// ranks.
#include "models/layers/axial_attention.h"

#include <torch/types.h>
#include <torch/utils.h>

#include <iostream>

#include "autograd/axial.h"
#include "parallel/launcher.h"

using tessera::Axial;
using tessera::AxialAttention;

// `image` is [batch, height, width, 32]. Gives the gradient of the first weight.
torch::Tensor Backpropagate(const torch::Tensor& image, const Axial& axial) {
  const tessera::AxialAttentionSizes sizes{.dim = 32, .heads = 4, .head_dim = 8};
  const auto rows = std::make_shared<AxialAttention>(AxialAttention::kRows, sizes);
  const auto columns = std::make_shared<AxialAttention>(AxialAttention::kColumns, sizes);
  tessera::InitializeParameters(*rows, /*seed=*/1, torch::kDouble);
  tessera::InitializeParameters(*columns, /*seed=*/2, torch::kDouble);

  // A rank that has whole rows can attend within them by itself.
  torch::Tensor x = axial.Scatter(image, Axial::kRows);
  x = x + rows->forward(x, axial.ByRows(image.sizes()));
  // One all-to-all trades them for whole columns.
  x = axial.RowToCol(x, image.size(1));
  x = x + columns->forward(x, axial.ByColumns(image.sizes()));

  axial.Gather(x, Axial::kColumns, image.size(2)).square().sum().backward();
  return rows->parameters().front().grad();  // It is already summed over the ranks.
}

int RankMain(const tessera::Rendezvous& place) {
  tessera::World world = tessera::World::Join(place).value();
  torch::manual_seed(1);
  const torch::Tensor image = torch::randn({1, 14, 9, 32}, torch::kDouble);  // Neither divides.
  const torch::Tensor split = Backpropagate(image, Axial::OfConsecutive(world, 4));
  world.Leave();

  const torch::Tensor serial = Backpropagate(image, Axial());
  const double error = ((split - serial).norm() / serial.norm()).item<double>();
  if (world.rank() == 0) std::cout << "The gradient is one rank's, within " << error << ".\n";
  return error < 1e-10 ? 0 : 1;
}

int main() { return tessera::LaunchLocalRanks(4, RankMain).exit_status; }
