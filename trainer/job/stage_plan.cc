#include "trainer/job/stage_plan.h"

#include <algorithm>
#include <iterator>

#include "base/name_patterns.h"
#include "parallel/status.h"

namespace tessera {
namespace {

absl::Status CheckBuffersAreListed(const Model& model, const std::vector<Stage>& stages) {
  std::set<const c10::TensorImpl*> listed;
  for (const Stage& stage : stages) {
    for (const at::Tensor& buffer : stage.buffers) listed.insert(buffer.unsafeGetTensorImpl());
  }
  for (const auto& buffer : model.named_buffers()) {
    if (listed.contains(buffer.value().unsafeGetTensorImpl())) continue;
    return BadInput(
        "pipeline.degree is above 1, but the model does not say which stage has the buffer ",
        buffer.key(), ". List it in Stage::buffers.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StagePlan> StagePlan::Create(Model& model, const StageOptions& options,
                                            int pipeline_degree) {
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

  TESSERA_ASSIGN_OR_RETURN(plan.partition,
                           Partition::Create(stages, options.pipeline, pipeline_degree));
  if (pipeline_degree > 1) TESSERA_RETURN_IF_ERROR(CheckBuffersAreListed(model, stages));

  std::vector<std::vector<at::Tensor>> roots(pipeline_degree);
  for (size_t i = 0; i < stages.size(); ++i) {
    if (wrapped.contains(stages[i].name)) continue;
    std::ranges::copy(stages[i].parameters, std::back_inserter(roots[plan.partition.RankOf(i)]));
  }
  for (int64_t blocks = 0; const Stage& stage : stages) {
    Entry& entry =
        plan.entries.emplace_back(stage, roots[plan.partition.RankOf(plan.entries.size())]);
    entry.gathered.insert(entry.gathered.end(), stage.parameters.begin(), stage.parameters.end());
    const bool is_due =
        stage.is_block && options.recompute_every > 0 && blocks++ % options.recompute_every == 0;
    if (is_due || recomputed.contains(stage.name)) entry.recompute = options.mode;
    entry.offload = options.offload_blocks && stage.is_block;
  }
  return plan;
}

}  // namespace tessera
