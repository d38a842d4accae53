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

// Gives one kind of module its own tensor-parallel degree. The tensor and data degrees, and for
// experts the expert degree, multiply to the number of ranks in a pipeline stage.
struct ModuleDegrees {
  std::optional<int> tensor;  // Defaults to the job's tensor degree, or to 1 for experts.
  std::optional<int> data;    // Derived from the other degrees. If it is given, it is checked.
};

struct LayoutOptions {
  DataParallelKind data = DataParallelKind::kFsdp;

  // num_replicas * shard_degree is the data-parallel size: the world size divided by the tensor,
  // axial, context and pipeline degrees. If one of the two is unset or -1, it is derived from the
  // other. If both are, HSDP has one replica per host.
  std::optional<int> num_replicas;
  std::optional<int> shard_degree;

  int tensor_degree = 1;
  int axial_degree = 1;

  // Puts the shard axis outside the replica axis, so that neighbouring ranks hold the same shard.
  // If neither num_replicas nor shard_degree is given, HSDP then has one shard per host.
  bool shards_outermost = false;

  int pipeline_degree = 1;
  int context_degree = 1;
  int expert_degree = 1;
  ModuleDegrees o_proj;
  ModuleDegrees mlp;
  ModuleDegrees lm_head;
  ModuleDegrees moe;

  // The axes to put outermost, in order. The other axes follow in their default order.
  Mesh::AxisNames axis_order;

  int ring_degree = 1;  // The factor of `context_degree` over which attention uses a ring.
};

// The meshes of a job: the main one, and one for each Module.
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
  // Returns the name of the module's tensor-parallel group: "o_proj", "mlp", "lm_head" or "moe_tp".
  static std::string NameOf(Module module);

  // Errors name fields as the trainer's `parallelism` block does.
  static absl::StatusOr<Layout> Create(const LayoutOptions& options, int world_size, int hosts = 1);

  const Mesh& mesh() const { return mesh_; }
  // Returns a module's mesh, whose axes are kPipeline, kReplicate, kShard, kExpert and kTensor. It
  // regroups the ranks within each pipeline stage, taken in the default order of the axes, so all
  // meshes agree on which stage a rank is in.
  const Mesh& mesh(Module module) const { return modules_[module]; }

  int pipeline_degree() const { return mesh_.Size({kPipeline}); }
  int num_replicas() const { return mesh_.Size({kReplicate}); }
  int shard_degree() const { return mesh_.Size({kShard}); }
  int context_degree() const { return mesh_.Size({kContext}); }
  int ring_degree() const { return ring_degree_; }
  int axial_degree() const { return mesh_.Size({kAxial}); }
  int tensor_degree() const { return mesh_.Size({kTensor}); }
  int tensor_degree(Module module) const { return mesh(module).Size({kTensor}); }
  int expert_degree() const { return mesh(kMoe).Size({kExpert}); }

  // The axes along which ranks see different samples, or in a module's mesh different tokens.
  static Mesh::AxisNames DataAxes() { return {kReplicate, kShard}; }
  // The axes within one pipeline stage.
  static Mesh::AxisNames StageAxes() { return {kReplicate, kShard, kContext, kAxial, kTensor}; }
  // The axes over which data parallelism shards the weights, and the axes over which it replicates
  // them. Context-parallel ranks see different tokens, so they count as data-parallel here.
  Mesh::AxisNames ShardAxes() const;
  Mesh::AxisNames ReplicaAxes() const;

  // Such as "pipeline 2, HSDP 2 replicas x 2 shards, tensor 2, mlp 4".
  std::string ToString() const;

 private:
  Layout(Mesh mesh, std::vector<Mesh> modules, bool is_ddp, int ring_degree)
      : mesh_(std::move(mesh)),
        modules_(std::move(modules)),
        is_ddp_(is_ddp),
        ring_degree_(ring_degree) {}

  Mesh mesh_;
  std::vector<Mesh> modules_;
  bool is_ddp_;
  int ring_degree_;
};

}  // namespace tessera
