#include "trainer/stage_plan.h"

#include <algorithm>

#include "parallel/status.h"
#include "trainer/name_patterns.h"

namespace tessera {

absl::StatusOr<StagePlan> StagePlan::Create(Model& model, const StageOptions& options) {
  using Names = std::vector<std::string>;
  const std::vector<Stage> stages = model.Stages();
  Names names;
  for (const Stage& stage : stages) names.push_back(stage.name);
  Names parameters;
  for (const Parameter& parameter : ListParameters(model)) parameters.push_back(parameter.name);
  if ((options.recompute_every > 0 || options.offload_blocks) &&
      std::ranges::none_of(stages, &Stage::is_block)) {
    return BadInput(options.offload_blocks ? "fsdp.activation_cpu_offload" : "recompute.every",
                    " is for blocks, but the model calls none of its stages one.");
  }
  StagePlan plan;
  TESSERA_ASSIGN_OR_RETURN(
      const auto recomputed,
      ChooseNames("recompute.stages", options.recomputed, names, "the stages"));
  TESSERA_ASSIGN_OR_RETURN(
      const auto wrapped,
      ChooseNames("fsdp.wrap", options.wrapped.value_or(Names{"*"}), names, "the stages"));
  TESSERA_ASSIGN_OR_RETURN(plan.unsharded, ChooseNames("fsdp.ignored_modules", options.unsharded,
                                                       parameters, "the parameters"));

  std::vector<at::Tensor> root;
  for (const Stage& stage : stages) {
    if (!wrapped.contains(stage.name)) {
      root.insert(root.end(), stage.parameters.begin(), stage.parameters.end());
    }
  }
  for (int64_t blocks = 0; const Stage& stage : stages) {
    Entry& entry = plan.entries.emplace_back(stage, root);
    entry.gathered.insert(entry.gathered.end(), stage.parameters.begin(), stage.parameters.end());
    const bool is_due =
        stage.is_block && options.recompute_every > 0 && blocks++ % options.recompute_every == 0;
    if (is_due || recomputed.contains(stage.name)) entry.recompute = options.mode;
    entry.offload = options.offload_blocks && stage.is_block;
  }
  return plan;
}

}  // namespace tessera
