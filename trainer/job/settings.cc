#include "trainer/job/settings.h"

#include <chrono>
#include <cmath>
#include <optional>
#include <string_view>
#include <utility>

#include "parallel/bounds.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// Far beyond any run.
constexpr int64_t kMaxSamples = int64_t{1} << 24;
constexpr int64_t kMaxTokens = int64_t{1} << 24;
constexpr double kMaxSeconds = 1e6;

absl::Status CheckCounts(const config::Config& config) {
  const config::Data& data = config.data();
  const int64_t micro = data.has_micro_batch_size() ? data.micro_batch_size() : 1;
  return CheckBounds({
      {"steps", config.steps(), 1, kMaxSteps},
      {"validate_every_steps", config.validate_every_steps(), 0, kMaxSteps},
      {"recompute.every", config.recompute().every(), 0, kMaxSteps},
      {"data.sequence_length", data.sequence_length(), 1, kMaxTokens},
      {"data.global_batch_size", data.global_batch_size(), 1, kMaxSamples},
      {"data.micro_batch_size", micro, 1, kMaxSamples},
      {"optimizer.max_skipped_steps", config.optimizer().max_skipped_steps(), 0, kMaxSteps},
      {"schedule.warmup_steps", config.optimizer().schedule().warmup_steps(), 0, kMaxSteps},
      {"generate.max_tokens", config.generate().max_tokens(), 1, kMaxTokens},
  });
}

absl::Status CheckOptimizer(const config::Optimizer& optimizer) {
  const config::Schedule& schedule = optimizer.schedule();
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({
      {"optimizer.learning_rate", optimizer.learning_rate()},
      {"optimizer.weight_decay", optimizer.weight_decay()},
      {"optimizer.max_grad_norm", optimizer.max_grad_norm()},
      {"schedule.final_learning_rate", schedule.final_learning_rate()},
  }));
  TESSERA_RETURN_IF_ERROR(CheckFractions(
      {{"optimizer.beta1", optimizer.beta1()}, {"optimizer.beta2", optimizer.beta2()}}));
  for (const config::ParameterGroup& group : optimizer.groups()) {
    TESSERA_RETURN_IF_ERROR(
        CheckNotNegative({{"groups.weight_decay", group.weight_decay()},
                          {"groups.learning_rate_scale", group.learning_rate_scale()}}));
    if (group.frozen() && (group.has_weight_decay() || group.learning_rate_scale() != 1)) {
      return BadInput("optimizer.groups freezes \"", group.pattern(),
                      "\", which then takes no weight decay and no learning rate.");
    }
  }
  // A stored config has the defaults written out, so only other values count as set.
  const config::Optimizer& usual = config::Optimizer::default_instance();
  for (const auto& [field, is_set] :
       {std::pair{"optimizer.beta1", optimizer.beta1() != usual.beta1()},
        {"optimizer.beta2", optimizer.beta2() != usual.beta2()},
        {"optimizer.epsilon", optimizer.epsilon() != usual.epsilon()}}) {
    if (is_set && optimizer.kind_case() != config::Optimizer::KIND_NOT_SET) {
      return BadInput(field, " is for AdamW, but another optimizer is named. Leave it out.");
    }
  }
  // With an epsilon that float32 rounds to 0, a gradient of 0 gives 0 / 0.
  if (!std::isfinite(optimizer.epsilon()) || optimizer.epsilon() < 1e-37) {
    return BadInput("optimizer.epsilon is ", optimizer.epsilon(),
                    ", but must be a number of 1e-37 or more.");
  }
  if (schedule.final_learning_rate() > optimizer.learning_rate() &&
      schedule.decay() != config::Schedule::CONSTANT) {
    return BadInput("schedule.final_learning_rate is ", schedule.final_learning_rate(),
                    ", but a decay cannot end above optimizer.learning_rate (",
                    optimizer.learning_rate(), ").");
  }
  if (schedule.final_learning_rate() != 0 && schedule.decay() == config::Schedule::CONSTANT) {
    return BadInput(
        "schedule.final_learning_rate is ", schedule.final_learning_rate(),
        ", but the rate is constant. Set schedule.decay to LINEAR or COSINE, or that rate to 0.");
  }
  return absl::OkStatus();
}

absl::StatusOr<WorldOptions> WorldFrom(const config::Config& config) {
  const config::Parallelism& parallelism = config.parallelism();
  const double seconds = parallelism.timeout_seconds();
  if (std::isnan(seconds) || seconds < 0.001 || seconds > kMaxSeconds) {
    return BadInput("parallelism.timeout_seconds is ", seconds, ", but must be from 0.001 to ",
                    kMaxSeconds, ".");
  }
  WorldOptions options{.checked = parallelism.checked(),
                       .timeout = std::chrono::milliseconds(std::llround(seconds * 1000))};
  if (parallelism.backend() == config::Parallelism::GLOO) options.backend = BackendKind::kGloo;
  if (parallelism.backend() == config::Parallelism::SHARED_MEMORY) {
    options.backend = BackendKind::kSharedMemory;
  }
  if (parallelism.backend() == config::Parallelism::NCCL) options.backend = BackendKind::kNccl;
  if (config.device() == config::Config::AUTO) options.device = DeviceKind::kAuto;
  if (config.device() == config::Config::CUDA) options.device = DeviceKind::kCuda;
  return options;
}

absl::StatusOr<std::optional<double>> AboveZero(std::string_view field, bool is_set, double value) {
  if (!is_set) return std::nullopt;
  TESSERA_RETURN_IF_ERROR(CheckAboveZero({{field, value}}));
  return value;
}

UpdateOptions UpdateOptionsFrom(const config::Optimizer& optimizer) {
  UpdateOptions options{.weight_decay = optimizer.weight_decay(),
                        .max_grad_norm = optimizer.max_grad_norm()};
  for (const config::ParameterGroup& group : optimizer.groups()) {
    options.groups.push_back(
        {group.pattern(),
         group.has_weight_decay() ? std::optional(group.weight_decay()) : std::nullopt,
         group.learning_rate_scale(),
         group.has_frozen() ? std::optional(group.frozen()) : std::nullopt});
  }
  return options;
}

Schedule ScheduleFrom(const config::Config& config) {
  const config::Schedule& given = config.optimizer().schedule();
  Schedule schedule{.peak = config.optimizer().learning_rate(),
                    .warmup_steps = given.warmup_steps(),
                    .last_step = config.steps()};
  if (given.has_final_learning_rate()) schedule.last = given.final_learning_rate();
  if (given.decay() == config::Schedule::LINEAR) schedule.decay = Schedule::Decay::kLinear;
  if (given.decay() == config::Schedule::COSINE) schedule.decay = Schedule::Decay::kCosine;
  return schedule;
}

}  // namespace

absl::StatusOr<Settings> Settings::From(const config::Config& config) {
  TESSERA_RETURN_IF_ERROR(CheckCounts(config));
  TESSERA_RETURN_IF_ERROR(CheckOptimizer(config.optimizer()));
  TESSERA_ASSIGN_OR_RETURN(const WorldOptions world, WorldFrom(config));
  TESSERA_ASSIGN_OR_RETURN(const auto epochs,
                           AboveZero("epochs", config.has_epochs(), config.epochs()));
  TESSERA_ASSIGN_OR_RETURN(
      const auto max_seconds,
      AboveZero("max_seconds", config.has_max_seconds(), config.max_seconds()));
  TESSERA_ASSIGN_OR_RETURN(const auto peak,
                           AboveZero("peak_flops_per_rank", config.has_peak_flops_per_rank(),
                                     config.peak_flops_per_rank()));
  TESSERA_ASSIGN_OR_RETURN(const CheckpointSettings checkpoint, CheckpointSettings::From(config));
  TESSERA_ASSIGN_OR_RETURN(const LayoutSettings layout, LayoutSettings::From(config.parallelism()));
  TESSERA_ASSIGN_OR_RETURN(const DataParallelOptions engine, EngineOptionsFrom(config));
  TESSERA_ASSIGN_OR_RETURN(const LayerPlan layers, LayerPlanFrom(config));
  TESSERA_ASSIGN_OR_RETURN(const StageOptions stages, StageOptionsFrom(config));
  TESSERA_ASSIGN_OR_RETURN(const std::optional<LoraOptions> lora, LoraOptions::From(config));
  TESSERA_ASSIGN_OR_RETURN(const auto beta, AboveZero("loss.dpo.beta", config.loss().has_dpo(),
                                                      config.loss().dpo().beta()));
  TESSERA_RETURN_IF_ERROR(
      CheckNotNegative({{"generate.temperature", config.generate().temperature()}}));
  TESSERA_RETURN_IF_ERROR(
      CheckFractions({{"data.validation_share", config.data().validation_share()}}));
  const config::Optimizer& optimizer = config.optimizer();
  const config::Data& data = config.data();
  const Kernels kernels =
      config.kernels() == config::Config::ATEN ? Kernels::kAten : Kernels::kFast;
  return Settings{
      .world = world,
      .layout = layout,
      .engine = engine,
      .sequence_parallel = config.parallelism().tensor().sequence_parallel(),
      .kernels = kernels,
      .layers = layers,
      .stages = stages,
      .batch = {data.global_batch_size(),
                data.has_micro_batch_size() ? std::optional(data.micro_batch_size()) : std::nullopt,
                config.seed(), data.prefetch()},
      .update = UpdateOptionsFrom(optimizer),
      .schedule = ScheduleFrom(config),
      .max_skipped_steps = optimizer.max_skipped_steps(),
      .epochs = epochs,
      .max_seconds = max_seconds,
      .peak_flops_per_rank = peak,
      .checkpoint = checkpoint,
      .lora = lora,
      .dpo_beta = beta};
}

}  // namespace tessera
