// Trains an unmodified torch::nn model on two ranks: under DDP, and then under FSDP.
#include "trainer/data_parallel/data_parallel.h"

#include <torch/torch.h>

#include <iostream>

#include "parallel/launcher.h"

using tessera::DataParallelKind;

// Fits y = x1 * x2, and gives the loss on the whole batch.
double Train(tessera::World& world, DataParallelKind kind) {
  torch::manual_seed(1);
  torch::nn::Sequential net;
  net->push_back(torch::nn::Linear(2, 32));
  net->push_back(torch::nn::Tanh());
  net->push_back(torch::nn::Linear(32, 1));
  const torch::Tensor x = torch::randn({64, 2});
  const torch::Tensor y = x.prod(1, /*keepdim=*/true);

  // These two lines are all that a serial program lacks.
  const auto layout = tessera::Layout::Create({.data = kind}, world.size()).value();
  tessera::DataParallel model(net, tessera::DataParallelGroups::Of(world, layout));

  // Each rank takes its share of the batch, and backward averages the gradients.
  const tessera::Group everyone = world.Everyone();
  torch::optim::SGD optimizer(model.parameters(), /*lr=*/0.05);
  for (int step = 0; step < 400; ++step) {
    optimizer.zero_grad();
    torch::mse_loss(model.forward(everyone.LocalSlice(x, 0)), everyone.LocalSlice(y, 0)).backward();
    optimizer.step();
  }

  const torch::NoGradGuard no_grad;
  const double loss = torch::mse_loss(model.forward(x), y).item<double>();
  int64_t held = 0;
  for (const torch::Tensor& parameter : model.parameters()) held += parameter.numel();
  if (world.rank() == 0) {
    std::cout << layout.ToString() << ": loss " << loss << ", with " << held << " weights here\n";
  }
  return loss;
}

// Under torchrun, mpirun or srun, this would be main, with World::FromEnvironment().
int RankMain(const tessera::Rendezvous& place) {
  tessera::World world = tessera::World::Join(place).value();
  const double ddp = Train(world, DataParallelKind::kDdp);
  const double fsdp = Train(world, DataParallelKind::kFsdp);
  world.Leave();
  if (world.rank() != 0) return 0;

  tessera::World alone = world.Alone();
  const double serial = Train(alone, DataParallelKind::kDdp);
  return std::abs(ddp - serial) < 1e-5 && std::abs(fsdp - serial) < 1e-5 ? 0 : 1;
}

int main() { return tessera::LaunchLocalRanks(2, RankMain).exit_status; }
