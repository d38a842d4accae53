// Turns the degrees that a user asks for into the mesh of a job, or an error that names the fix.
//
//   const Layout layout = Layout::Create({.tensor_degree = 2}, /*world_size=*/8).value();
//   layout.mesh().GroupOf(5, {Layout::kShard});  // {1, 3, 5, 7}
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "parallel/mesh.h"

namespace tessera {

enum class DataParallelKind : uint8_t {
  kFsdp,  // One copy of the model, sharded over all data-parallel ranks.
  kHsdp,  // Several copies, each sharded.
  kDdp,   // A whole copy on each data-parallel rank.
};

struct LayoutOptions {
  DataParallelKind data = DataParallelKind::kFsdp;

  // Their product is the ranks that the other degrees leave. One that is unset or -1 is derived
  // from the other. With neither, HSDP has one replica a host.
  std::optional<int> num_replicas;
  std::optional<int> shard_degree;

  int tensor_degree = 1;
  int axial_degree = 1;

  // Puts the shards outside the replicas, so that neighbours hold the same shard. With neither
  // degree, HSDP then has one shard a host.
  bool shards_outermost = false;
};

class Layout {
 public:
  // The mesh's axes, by default from outermost to innermost.
  static constexpr const char* kReplicate = "dp_replicate";
  static constexpr const char* kShard = "dp_shard";
  static constexpr const char* kAxial = "axial";
  static constexpr const char* kTensor = "tensor";

  // Errors name fields as the trainer's `parallelism` block does.
  static absl::StatusOr<Layout> Create(const LayoutOptions& options, int world_size, int hosts = 1);

  const Mesh& mesh() const { return mesh_; }
  int num_replicas() const { return mesh_.Size({kReplicate}); }
  int shard_degree() const { return mesh_.Size({kShard}); }
  int axial_degree() const { return mesh_.Size({kAxial}); }
  int tensor_degree() const { return mesh_.Size({kTensor}); }

  // The axes along which ranks see different samples.
  static Mesh::AxisNames DataAxes() { return {kReplicate, kShard}; }

  // Such as "HSDP 2 replicas x 2 shards, tensor 2".
  std::string ToString() const;

 private:
  explicit Layout(Mesh mesh) : mesh_(std::move(mesh)) {}

  Mesh mesh_;
};

// The divisors of `n` for an error message, such as "1, 2, 3 or 6".
std::string ListDivisors(int64_t n);

}  // namespace tessera
