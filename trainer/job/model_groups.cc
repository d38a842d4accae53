#include "trainer/job/model_groups.h"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "parallel/status.h"

namespace tessera {
namespace {

using Holders = std::map<const c10::TensorImpl*, std::set<int>>;

std::optional<Layout::Module> ModuleOf(const Parameter& parameter) {
  for (const Sharding::Axis& axis : parameter.sharding.axes()) {
    for (const Layout::Module module : Layout::kModules) {
      if (axis.group.name() == Layout::NameOf(module)) return module;
    }
  }
  return std::nullopt;
}

// The ranks of the pipeline that use each parameter and buffer.
Holders HoldersOf(const StagePlan& plan) {
  Holders holders;
  for (size_t i = 0; i < plan.entries.size(); ++i) {
    const Stage& stage = plan.entries[i].stage;
    for (const auto* const tensors : {&stage.parameters, &stage.buffers}) {
      for (const at::Tensor& x : *tensors) {
        holders[x.unsafeGetTensorImpl()].insert(plan.partition.RankOf(i));
      }
    }
  }
  return holders;
}

std::optional<ContextGroups> RingOf(World& world, const Layout& layout) {
  const int parts = layout.ring_degree();
  if (parts == 1) return std::nullopt;
  const std::vector<int> ranks = layout.mesh().GroupOf(world.rank(), {Layout::kContext});
  const int each = layout.context_degree() / parts;
  const int own = layout.mesh().IndexInGroup(world.rank(), {Layout::kContext});
  const auto first = ranks.begin() + (own - own % each);
  std::vector<int> ring;
  for (int i = own % each; i < layout.context_degree(); i += each) ring.push_back(ranks[i]);
  return ContextGroups{world.GroupOf("all-to-all", {first, first + each}, Channel::kForeground),
                       world.GroupOf("ring", ring)};
}

}  // namespace

ModelLayout ModelGroupsOf(World& world, const Layout& layout) {
  const auto own_group = [&](Layout::Module module) -> std::optional<Group> {
    if (layout.tensor_degree(module) == layout.tensor_degree()) return std::nullopt;
    return world.GroupOf(Layout::NameOf(module),
                         layout.mesh(module).GroupOf(world.rank(), {Layout::kTensor}),
                         Channel::kForeground);
  };
  return {.tensor = world.GroupAlong(layout.mesh(), {Layout::kTensor}, Channel::kForeground),
          .axial = Axial::Of(world, layout),
          .context = world.GroupAlong(layout.mesh(), {Layout::kContext}, Channel::kForeground),
          .o_proj = own_group(Layout::kOProj),
          .mlp = own_group(Layout::kMlp),
          .lm_head = own_group(Layout::kLmHead),
          .experts = ExpertGroups::Of(world, layout),
          .ring = RingOf(world, layout)};
}

absl::Status CheckUsesLayout(const Model& model, const Layout& layout) {
  if (layout.context_degree() > 1 && !model.splits_context()) {
    return BadInput(
        "context.degree is ", layout.context_degree(),
        ", but the model cannot split a sequence. A model over a grid takes axial.degree.");
  }
  if (layout.pipeline_degree() > 1 && model.max_recycles() > 0) {
    return BadInput("pipeline.degree is ", layout.pipeline_degree(),
                    ", but the model recycles its outputs, which a pipeline cannot. Use "
                    "axial.degree, or no recycles.");
  }
  std::set<std::optional<Layout::Module>> used;
  std::set<std::optional<Layout::Module>> split;
  for (const Parameter& parameter : ListParameters(model)) {
    used.insert(ModuleOf(parameter));
    if (parameter.sharding.NumParts() > 1) split.insert(ModuleOf(parameter));
  }
  for (const Layout::Module module : {Layout::kOProj, Layout::kMlp, Layout::kLmHead}) {
    const int degree = layout.tensor_degree(module);
    if (degree == layout.tensor_degree()) continue;
    const std::string said = absl::StrCat(Layout::NameOf(module), ".tensor_degree is ", degree);
    if (!used.contains(module)) {
      return BadInput(said, ", but the model has no such module.",
                      module == Layout::kMlp && used.contains(Layout::kMoe)
                          ? " Experts take expert.tensor_degree."
                          : "");
    }
    if (degree > 1 && !split.contains(module)) {
      return BadInput(said, ", but tensor.layer_plan splits none of that module's weights.");
    }
  }
  for (const auto& [field, degree] :
       {std::pair{"expert.degree", layout.expert_degree()},
        {"expert.tensor_degree", layout.tensor_degree(Layout::kMoe)}}) {
    if (degree > 1 && !used.contains(Layout::kMoe)) {
      return BadInput(field, " is ", degree,
                      ", but the model has no experts. Give it some, as with moe.experts.");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckKeepsSamplesApart(const Model& model, const Layout& layout) {
  const bool has_experts = std::ranges::any_of(
      ListParameters(model),
      [](const Parameter& parameter) { return ModuleOf(parameter) == Layout::kMoe; });
  std::vector<std::pair<std::string, bool>> mixers = {
      {"pipeline.degree", layout.pipeline_degree() > 1},
      {"context.degree", layout.context_degree() > 1}};
  for (const Layout::Module module : {Layout::kOProj, Layout::kMlp, Layout::kLmHead}) {
    mixers.emplace_back(absl::StrCat(Layout::NameOf(module), ".tensor_degree"),
                        layout.tensor_degree(module) != layout.tensor_degree());
  }
  mixers.emplace_back("experts on several ranks", has_experts && layout.mesh().ranks().size() > 1);
  for (const auto& [what, mixes] : mixers) {
    if (!mixes) continue;
    return BadInput("optimizer.max_sample_grad_norm does not go with ", what,
                    ", under which no rank's group holds one sample's whole gradient.");
  }
  return absl::OkStatus();
}

DataParallelOptions PlaceParameters(DataParallelOptions options, const Model& model,
                                    const StagePlan& plan, World& world, const Layout& layout) {
  const int own = layout.mesh().IndexInGroup(world.rank(), {Layout::kPipeline});
  Holders holders = HoldersOf(plan);
  const auto place = [&](const std::string& name, const at::Tensor& x) -> const std::set<int>& {
    const std::set<int>& stages = holders[x.unsafeGetTensorImpl()];
    if (!stages.empty() && !stages.contains(own)) options.elsewhere.insert(name);
    return stages;
  };
  for (const auto& buffer : model.named_buffers()) place(buffer.key(), buffer.value());

  std::map<Layout::Module, std::shared_ptr<const DataParallelGroups>> of_module;
  for (const Parameter& parameter : ListParameters(model)) {
    const std::set<int>& stages = place(parameter.name, parameter.tensor);
    if (!stages.contains(own)) continue;
    const std::optional<Layout::Module> module = ModuleOf(parameter);
    const auto connect = [&](const std::set<int>& tied) {
      return std::make_shared<DataParallelGroups>(
          DataParallelGroups::Of(world, layout, module, tied));
    };
    if (stages.size() > 1) {
      // A parameter that pipeline stages share gets its own bucket, so that it is sharded
      // identically in each stage.
      options.groups_of[parameter.name] = connect(stages);
    } else if (module) {
      if (!of_module.contains(*module)) of_module[*module] = connect({});
      options.groups_of[parameter.name] = of_module[*module];
    }
  }
  return options;
}

}  // namespace tessera
