#include "trainer/job/parallelism_settings.h"

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/job/checkpoint_settings.h"
#include "trainer/job/layout_settings.h"

namespace tessera {
namespace {

using config::Fsdp;

// Returns the compute dtype, and the dtype in which gradients are reduced.
absl::StatusOr<std::pair<at::ScalarType, at::ScalarType>> DtypesFrom(
    const config::Parallelism& parallelism) {
  const config::DataParallel& data = parallelism.data();
  if (data.param_dtype() == config::FLOAT64) return std::pair(at::kDouble, at::kDouble);
  Agreed<config::Dtype> compute;
  Agreed<config::Dtype> reduce;
  if (data.has_param_dtype()) {
    TESSERA_RETURN_IF_ERROR(
        compute.Add(data.param_dtype(), "data.param_dtype", Dtype_Name(data.param_dtype())));
  }
  if (data.has_reduce_dtype()) {
    TESSERA_RETURN_IF_ERROR(
        reduce.Add(data.reduce_dtype(), "data.reduce_dtype", Dtype_Name(data.reduce_dtype())));
  }
  if (parallelism.fsdp().has_mixed_precision()) {
    const Fsdp::MixedPrecision mode = parallelism.fsdp().mixed_precision();
    const std::string& shown = Fsdp::MixedPrecision_Name(mode);
    TESSERA_RETURN_IF_ERROR(compute.Add(mode == Fsdp::FULL ? config::FLOAT32 : config::BFLOAT16,
                                        "fsdp.mixed_precision", shown));
    TESSERA_RETURN_IF_ERROR(reduce.Add(mode == Fsdp::PURE ? config::BFLOAT16 : config::FLOAT32,
                                       "fsdp.mixed_precision", shown));
  }
  return std::pair(DtypeFrom(compute.value.value_or(config::FLOAT32)),
                   DtypeFrom(reduce.value.value_or(config::FLOAT32)));
}

absl::StatusOr<int> PrefetchOf(std::string_view field, bool is_on, int limit) {
  if (limit < 1) return BadInput(field, "_limit is ", limit, ", but must be 1 or more.");
  if (!is_on && limit != 1) {
    return BadInput(field, "_limit is ", limit, ", but ", field, " turns prefetching off.");
  }
  return is_on ? limit : 0;
}

Style::Split SplitOf(config::LayerRule::Style style) {
  if (style == config::LayerRule::COLUMN_WISE) return Style::kColumnWise;
  if (style == config::LayerRule::ROW_WISE) return Style::kRowWise;
  return style == config::LayerRule::REPLICATED ? Style::kReplicated : Style::kSequenceParallel;
}

std::optional<Style::Layout> LayoutOf(bool is_set, config::LayerRule::Layout layout) {
  if (!is_set) return std::nullopt;
  if (layout == config::LayerRule::WHOLE) return Style::kWhole;
  return layout == config::LayerRule::BY_SEQUENCE ? Style::kBySequence : Style::kByFeature;
}

std::vector<std::string> ListOf(const auto& field) { return {field.begin(), field.end()}; }

absl::StatusOr<PipelineOptions> PipelineFrom(const config::PipelineParallel& pipeline) {
  using Given = config::PipelineParallel;
  const bool interleaves = pipeline.schedule() == Given::INTERLEAVED_1F1B;
  const int usual = interleaves ? 2 : 1;
  const int chunks = pipeline.has_chunks_per_rank() ? pipeline.chunks_per_rank() : usual;
  const bool splits = pipeline.schedule() == Given::ZERO_BUBBLE;
  if (chunks < usual || (chunks > 1 && !interleaves && !splits)) {
    return BadInput("pipeline.chunks_per_rank is ", chunks, ", but pipeline.schedule is ",
                    Given::Schedule_Name(pipeline.schedule()),
                    ". INTERLEAVED_1F1B takes 2 or more, ZERO_BUBBLE 1 or more, and the others 1.");
  }
  using enum PipelineOptions::Schedule;
  const auto schedule = pipeline.schedule() == Given::GPIPE ? kGPipe : kOneForwardOneBackward;
  return PipelineOptions{splits ? kZeroBubble : schedule, chunks, ListOf(pipeline.split_before()),
                         pipeline.reduce_once()};
}

}  // namespace

absl::StatusOr<DataParallelOptions> EngineOptionsFrom(const config::Config& config) {
  const Fsdp& fsdp = config.parallelism().fsdp();
  if (!fsdp.use_orig_params()) {
    return BadInput(
        "fsdp.use_orig_params is false, but here parameters always keep their own names. Leave it "
        "out.");
  }
  TESSERA_ASSIGN_OR_RETURN(const auto dtypes, DtypesFrom(config.parallelism()));
  const auto [compute, reduce] = dtypes;
  if (fsdp.keep_low_precision_grads() && reduce != at::kBFloat16 && compute != at::kDouble) {
    return BadInput(
        "fsdp.keep_low_precision_grads is true, but gradients are not reduced in bfloat16. Set "
        "fsdp.mixed_precision to PURE, or data.reduce_dtype to BFLOAT16.");
  }
  TESSERA_ASSIGN_OR_RETURN(
      const int forward,
      PrefetchOf("fsdp.forward_prefetch", fsdp.forward_prefetch(), fsdp.forward_prefetch_limit()));
  TESSERA_ASSIGN_OR_RETURN(const int backward, PrefetchOf("fsdp.backward_prefetch",
                                                          fsdp.backward_prefetch() != Fsdp::NONE,
                                                          fsdp.backward_prefetch_limit()));
  const Fsdp::ShardingStrategy strategy = fsdp.sharding_strategy();
  return DataParallelOptions{
      .param_dtype = compute,
      .reduce_dtype = reduce,
      .keep_low_precision_grads = fsdp.keep_low_precision_grads(),
      .reshard_after_forward =
          strategy != Fsdp::SHARD_GRAD_OP && strategy != Fsdp::_HYBRID_SHARD_ZERO2,
      .forward_prefetch = forward,
      .backward_prefetch = backward,
      .backward_prefetch_late = fsdp.backward_prefetch() == Fsdp::BACKWARD_POST,
      .limit_all_gathers = fsdp.limit_all_gathers(),
      .cpu_offload = fsdp.cpu_offload(),
      .sync_module_states = fsdp.sync_module_states(),
      .seed = config.seed()};
}

absl::StatusOr<LayerPlan> LayerPlanFrom(const config::Config& config) {
  const Fsdp& fsdp = config.parallelism().fsdp();
  const config::TensorParallel& tensor = config.parallelism().tensor();
  for (const auto& [field, is_used] :
       {std::pair{"fsdp.te_shard_fp8_weight", fsdp.te_shard_fp8_weight()},
        {"fsdp.te_checkpoint_wrapper", fsdp.te_checkpoint_wrapper()},
        {"fp8.skip_modules", !config.fp8().skip_modules().empty()}}) {
    if (is_used && !config.fp8().enabled()) {
      return BadInput(field, " is for fp8 linear layers, but fp8.enabled is false.");
    }
  }
  if (tensor.enable_async() && !tensor.sequence_parallel()) {
    return BadInput(
        "tensor.enable_async overlaps the collectives along the sequence, but "
        "tensor.sequence_parallel is false.");
  }
  LayerPlan plan{.async = tensor.enable_async(),
                 .fp8 = config.fp8().enabled(),
                 .fp8_skipped = ListOf(config.fp8().skip_modules())};
  for (const config::LayerRule& rule : tensor.layer_plan()) {
    if (!rule.has_style()) {
      return BadInput(
          "tensor.layer_plan has \"", rule.pattern(),
          "\" with no style. Give it COLUMN_WISE, ROW_WISE, SEQUENCE_PARALLEL or REPLICATED.");
    }
    plan.rules.push_back(
        {rule.pattern(),
         {SplitOf(rule.style()), LayoutOf(rule.has_input_layout(), rule.input_layout()),
          LayoutOf(rule.has_output_layout(), rule.output_layout())}});
  }
  return plan;
}

absl::StatusOr<StageOptions> StageOptionsFrom(const config::Config& config) {
  const Fsdp& fsdp = config.parallelism().fsdp();
  const config::Recompute& recompute = config.recompute();
  Agreed<int64_t> every;
  if (recompute.has_every()) {
    TESSERA_RETURN_IF_ERROR(
        every.Add(recompute.every(), "recompute.every", absl::StrCat(recompute.every())));
  }
  if (fsdp.has_activation_checkpointing()) {
    const bool is_on = fsdp.activation_checkpointing();
    if (!is_on && !recompute.stages().empty()) {
      return BadInput(
          "fsdp.activation_checkpointing is false, but recompute.stages names some. Leave one of "
          "them out.");
    }
    TESSERA_RETURN_IF_ERROR(
        every.Add(is_on ? 1 : 0, "fsdp.activation_checkpointing", is_on ? "true" : "false"));
  }
  if ((recompute.selective() || fsdp.te_checkpoint_wrapper()) && every.value.value_or(0) == 0 &&
      recompute.stages().empty()) {
    return BadInput(recompute.selective() ? "recompute.selective" : "fsdp.te_checkpoint_wrapper",
                    " is true, but nothing is recomputed. Set recompute.every.");
  }
  if (fsdp.auto_wrap() && !fsdp.wrap().empty()) {
    return BadInput(
        "fsdp.wrap names stages, but fsdp.auto_wrap is true, which takes them all. Set that to "
        "false.");
  }
  TESSERA_ASSIGN_OR_RETURN(PipelineOptions pipeline, PipelineFrom(config.parallelism().pipeline()));
  return StageOptions{
      .recompute_every = every.value.value_or(0),
      .recomputed = ListOf(recompute.stages()),
      .mode = {fsdp.activation_checkpointing_reentrant(), recompute.selective(),
               fsdp.te_checkpoint_wrapper()},
      .offload_blocks = fsdp.activation_cpu_offload(),
      .wrapped = fsdp.auto_wrap() ? std::nullopt : std::optional(ListOf(fsdp.wrap())),
      .unsharded = ListOf(fsdp.ignored_modules()),
      .pipeline = std::move(pipeline)};
}

}  // namespace tessera
