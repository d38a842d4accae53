// Which ranks work together? That is arithmetic, and needs neither processes nor libtorch.
#include "parallel/mesh.h"

#include <iostream>

#include "absl/strings/str_join.h"
#include "parallel/layout.h"

using tessera::Layout;
using tessera::Mesh;

int main() {
  // Eight ranks, counted along the last axis first.
  const Mesh mesh = Mesh::Create({{"data", 4}, {"tensor", 2}}).value();
  std::cout << mesh.ToString() << "\n";
  for (const char* const axis : {"tensor", "data"}) {
    std::cout << "Rank 5's " << axis << " group: " << absl::StrJoin(mesh.GroupOf(5, {axis}), " ")
              << "\n";
  }

  // A Layout makes a job's mesh from its degrees. Data parallelism takes the ranks that are left.
  const Layout layout =
      Layout::Create({.tensor_degree = 8, .pipeline_degree = 4}, /*world_size=*/512).value();
  std::cout << layout.ToString() << "\n";

  // Degrees that do not fit give an error that names the fix.
  std::cout << Layout::Create({.tensor_degree = 3}, /*world_size=*/8).status().message() << "\n";
}
