#include "trainer/job/job_parts.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <mutex>
#include <string>

#include "autograd/ops/gpu.h"
#include "parallel/status.h"
#include "trainer/job/model_groups.h"
#include "trainer/job/preflight.h"

namespace tessera {
namespace {

absl::Status CheckFp8(const Settings& settings, at::Device device) {
  const bool is_emulated =
      settings.kernels == Kernels::kAten || settings.engine.param_dtype == at::kDouble;
  if (!settings.layers.fp8 || is_emulated || ops::Gpu::Of(device) == nullptr ||
      ops::CapabilityOf(device) >= 89) {
    return absl::OkStatus();
  }
  return BadInput(
      "fp8.enabled is true, but this GPU is below compute capability 8.9. With kernels: ATEN it is "
      "emulated.");
}

}  // namespace

int64_t CountElements(const Model& model, bool only_trainable) {
  int64_t count = 0;
  for (const Parameter& parameter : ListParameters(model)) {
    if (only_trainable && !parameter.tensor.requires_grad()) continue;
    count += c10::multiply_integers(parameter.sharding.whole_shape());
  }
  return count;
}

void SeedLibtorch(uint64_t seed, at::Device device) {
  for (const at::Device one : {at::Device(at::kCPU), device}) {
    if (!one.is_cpu() && !one.is_cuda()) continue;
    at::Generator generator = at::globalContext().defaultGenerator(one);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

absl::StatusOr<Job::Parts> Job::Parts::Create(const config::Config& config,
                                              const Registry& registry, World& world,
                                              Purpose purpose, const InitialState& initial) {
  TESSERA_ASSIGN_OR_RETURN(const Settings settings, Settings::From(config));
  TESSERA_ASSIGN_OR_RETURN(const Layout layout,
                           settings.layout.Create(world.size(), world.num_hosts()));
  Parts parts{settings, layout};
  if (initial.stored) parts.settings.engine.seed.reset();
  parts.settings.engine.keeps_rounded_weights = ops::CapabilityOf(world.device()) > 0;

  ModelLayout model_layout = ModelGroupsOf(world, layout);
  model_layout.sequence_parallel = settings.sequence_parallel;
  model_layout.kernels = settings.kernels;
  const Group scales =
      settings.layers.fp8
          ? world.GroupOf("fp8", layout.mesh().GroupOf(world.rank(), Layout::StageAxes()),
                          Channel::kForeground)
          : Group();
  TESSERA_RETURN_IF_ERROR(CheckFp8(settings, world.device()));
  SeedLibtorch(config.seed(), world.device());
  TESSERA_ASSIGN_OR_RETURN(parts.model, registry.MakeModel(config.model(), model_layout));

  TESSERA_ASSIGN_OR_RETURN(const auto in_fp8,
                           settings.layers.ApplyTo(*parts.model, model_layout.tensor, scales));
  TESSERA_ASSIGN_OR_RETURN(parts.settings.engine.without_master,
                           ChooseTrainable(*parts.model, settings.lora, settings.update));
  for (const Parameter& parameter : ListParameters(*parts.model)) {
    if (purpose == Purpose::kInfer) parts.settings.engine.without_master.insert(parameter.name);
  }
  TESSERA_RETURN_IF_ERROR(parts.model->SetLoss(settings.loss));
  TESSERA_RETURN_IF_ERROR(CheckUsesLayout(*parts.model, layout));
  if (purpose == Purpose::kTrain) {
    if (settings.max_sample_grad_norm > 0)
      TESSERA_RETURN_IF_ERROR(CheckKeepsSamplesApart(*parts.model, layout));
    TESSERA_ASSIGN_OR_RETURN(const std::shared_ptr<Optimizer> usual,
                             registry.MakeOptimizer(config.optimizer(), settings.kernels));
    TESSERA_ASSIGN_OR_RETURN(parts.optimizers,
                             ChooseOptimizers(*parts.model, usual, settings, world.device()));
  }
  TESSERA_RETURN_IF_ERROR(CheckModelFits(*parts.model, parts.optimizers, parts.settings, world));
  if (config.parallelism().fsdp().te_shard_fp8_weight()) {
    parts.settings.engine.is_gathered_in_fp8 = [in_fp8](const std::string& name) {
      return in_fp8.contains(name);
    };
  }
  TESSERA_ASSIGN_OR_RETURN(
      parts.plan, StagePlan::Create(*parts.model, settings.stages, layout.pipeline_degree()));
  if (purpose != Purpose::kInfer) {
    TESSERA_RETURN_IF_ERROR(parts.OpenData(config, registry, world, purpose, initial));
  }
  return parts;
}

absl::Status Job::Parts::OpenData(const config::Config& config, const Registry& registry,
                                  const World& world, Purpose purpose,
                                  const InitialState& initial) {
  const SourceRequest request{.data = &config.data(),
                              .seed = config.seed(),
                              .input = model->input(),
                              .vocab_size = model->vocab_size(),
                              .has_tokenizer = HasTokenizer(initial.side_files),
                              .shapes_only = world.device().is_meta(),
                              .trains = purpose == Purpose::kTrain,
                              .wants_pairs = settings.loss.dpo_beta.has_value()};
  if (purpose == Purpose::kTrain) {
    phase = initial.phase;
    TESSERA_ASSIGN_OR_RETURN(train, phase.OpenData(config.model(), registry, request));
    TESSERA_ASSIGN_OR_RETURN(
        schedule, TrainingSchedule::Create(
                      settings.schedule,
                      {.tokens_per_sample = train->tokens_per_sample(),
                       .epoch_samples = train->size(),
                       .samples_taken = phase.SamplesTakenAt(initial.position),
                       .phase_start = {phase.step, phase.tokens},
                       .now = {initial.steps_done, phase.TokensAt(initial.position, *train)}}));
    TESSERA_ASSIGN_OR_RETURN(const Batch shapes, train->Read({}));
    TESSERA_RETURN_IF_ERROR(CheckBatchFits(shapes, settings.batch.global_size, world));
    // Steps with collectives or copies to the host are not captured as CUDA graphs. Nor are models
    // with buffers, which the trial replay would update a second time.
    may_capture = config.cuda_graph() && world.size() == 1 &&
                  ops::Gpu::Of(world.device()) != nullptr && !settings.engine.cpu_offload &&
                  !settings.stages.offload_blocks && model->buffers().empty() &&
                  settings.max_sample_grad_norm == 0 && model->IsCapturable(shapes);
    if (const std::optional<double> flops = model->FlopsPerSample(shapes)) {
      // One of a linear layer's three matmuls is for its weight's gradient, which a frozen one
      // lacks.
      const double frozen =
          1 - static_cast<double>(CountElements(*model, /*only_trainable=*/true)) /
                  static_cast<double>(CountElements(*model, /*only_trainable=*/false));
      flops_per_token = *flops * (1 - frozen / 3) / static_cast<double>(train->tokens_per_sample());
    }
  }
  TESSERA_ASSIGN_OR_RETURN(validation,
                           Validation::Sources::Open(config, registry, *model, request));
  if (validation.All().empty() && purpose == Purpose::kEvaluate) {
    return BadInput("There is nothing to evaluate on. Set data.validation_files.");
  }
  if (!validation.main && settings.checkpoint.keep_best > 0) {
    return BadInput("checkpoint.keep_best is ", settings.checkpoint.keep_best,
                    ", but there is nothing to validate on. Set data.validation_files.");
  }
  if (validation.All().empty() && config.validate_every_steps() > 0 &&
      config.generate().prompts().empty()) {
    return BadInput("validate_every_steps is ", config.validate_every_steps(),
                    ", but there is nothing to validate on. Set data.validation_files.");
  }
  const int64_t length = (train ? train.get() : validation.All()[0])->tokens_per_sample();
  if (const std::optional<int64_t> most = model->max_length(); most && length > *most) {
    return BadInput("data.sequence_length is ", length, ", but the model has learned only ", *most,
                    " positions.");
  }
  if (world.rank() == 0 && !request.shapes_only && (!initial.resumes || initial.starts_phase)) {
    TESSERA_RETURN_IF_ERROR(CheckTargets(*model, train.get(), validation.All()));
  }
  return absl::OkStatus();
}

}  // namespace tessera
