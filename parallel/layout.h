// Turns the degrees that a user asks for into the meshes of a job, or an error that names the fix.
//
//   const Layout layout = Layout::Create({.tensor_degree = 2}, /*world_size=*/8).value();
//   layout.mesh().GroupOf(5, {Layout::kShard});                  // {1, 3, 5, 7}
//   layout.mesh(Layout::kMlp).GroupOf(5, {Layout::kTensor});     // {4, 5}
//   layout.mesh(Layout::kMoe).GroupOf(5, Layout::DataAxes());    // All 8.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/mesh.h"

namespace tessera {

enum class DataParallelKind : uint8_t {
  kFsdp,  // One copy of the model, sharded over all data-parallel ranks.
  kHsdp,  // Several copies, each sharded.
  kDdp,   // A whole copy on each data-parallel rank.
};

// How one kind of module factors the ranks of a pipeline stage.
struct ModuleDegrees {
  std::optional<int> tensor;  // By default the job's, and for experts 1.
  std::optional<int> data;    // The ranks that are left. If it is given, it is checked.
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

  int pipeline_degree = 1;
  int context_degree = 1;
  int expert_degree = 1;
  ModuleDegrees o_proj;
  ModuleDegrees mlp;
  ModuleDegrees lm_head;
  ModuleDegrees moe;

  // The outermost axes. The others follow in their usual order.
  Mesh::AxisNames axis_order;
};

class Layout {
 public:
  // The mesh's axes, by default from outermost to innermost.
  static constexpr const char* kPipeline = "pipeline";
  static constexpr const char* kReplicate = "dp_replicate";
  static constexpr const char* kShard = "dp_shard";
  static constexpr const char* kContext = "context";
  static constexpr const char* kAxial = "axial";
  static constexpr const char* kTensor = "tensor";
  // Only in the meshes of modules.
  static constexpr const char* kExpert = "expert";

  // The parts of a model that have a mesh of their own.
  enum Module : uint8_t { kOProj, kMlp, kLmHead, kMoe };
  static constexpr std::array kModules = {kOProj, kMlp, kLmHead, kMoe};
  // Of its tensor group: "o_proj", "mlp", "lm_head" or "moe_tp".
  static std::string NameOf(Module module);

  // Errors name fields as the trainer's `parallelism` block does.
  static absl::StatusOr<Layout> Create(const LayoutOptions& options, int world_size, int hosts = 1);

  const Mesh& mesh() const { return mesh_; }
  // Its axes are kPipeline, kReplicate, kShard, kExpert and kTensor. It factors each stage's ranks
  // anew, taken in the default order of the axes, so every mesh agrees on a rank's stage.
  const Mesh& mesh(Module module) const { return modules_[module]; }

  int pipeline_degree() const { return mesh_.Size({kPipeline}); }
  int num_replicas() const { return mesh_.Size({kReplicate}); }
  int shard_degree() const { return mesh_.Size({kShard}); }
  int context_degree() const { return mesh_.Size({kContext}); }
  int axial_degree() const { return mesh_.Size({kAxial}); }
  int tensor_degree() const { return mesh_.Size({kTensor}); }
  int tensor_degree(Module module) const { return mesh(module).Size({kTensor}); }
  int expert_degree() const { return mesh(kMoe).Size({kExpert}); }

  // The axes along which ranks see different samples, or in a module's mesh different tokens.
  static Mesh::AxisNames DataAxes() { return {kReplicate, kShard}; }
  // Those of one pipeline stage.
  static Mesh::AxisNames StageAxes() { return {kReplicate, kShard, kContext, kAxial, kTensor}; }
  // Those that shard the weights, and those that replicate them. Context ranks have other tokens,
  // so they count as data-parallel here.
  Mesh::AxisNames ShardAxes() const;
  Mesh::AxisNames ReplicaAxes() const;

  // Such as "pipeline 2, HSDP 2 replicas x 2 shards, tensor 2, mlp 4".
  std::string ToString() const;

 private:
  Layout(Mesh mesh, std::vector<Mesh> modules, bool is_ddp)
      : mesh_(std::move(mesh)), modules_(std::move(modules)), is_ddp_(is_ddp) {}

  Mesh mesh_;
  std::vector<Mesh> modules_;
  bool is_ddp_;
};

}  // namespace tessera
