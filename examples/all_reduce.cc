// Starts four ranks, lays them out as a 2 x 2 mesh, and sums their numbers along one axis.
#include <ATen/ATen.h>

#include <iostream>

#include "parallel/launcher.h"
#include "parallel/mesh.h"
#include "parallel/world.h"

namespace {

int RankMain(const tessera::Rendezvous& place) {
  tessera::World world = tessera::World::Join(place).value();
  const tessera::Mesh mesh = tessera::Mesh::Create({{"data", 2}, {"tensor", 2}}).value();
  const tessera::Group pair = world.GroupAlong(mesh, {"tensor"});  // {0, 1} or {2, 3}

  const at::Tensor number = at::tensor(world.rank());
  pair.AllReduce(number);
  const int sum = number.item<int>();
  std::cout << "Rank " << world.rank() << " has the sum " << sum << ".\n";

  world.Leave();
  return sum == (world.rank() < 2 ? 0 + 1 : 2 + 3) ? 0 : 1;
}

}  // namespace

int main() { return tessera::LaunchLocalRanks(4, RankMain).exit_status; }
