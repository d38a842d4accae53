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
      {"validate_every_steps", config.validate_every_steps(), 0, kMaxSteps},
      {"recompute.every", config.recompute().every(), 0, kMaxSteps},
      {"data.sequence_length", data.sequence_length(), 1, kMaxTokens},
      {"data.global_batch_size", data.global_batch_size(), 1, kMaxSamples},
      {"data.micro_batch_size", micro, 1, kMaxSamples},
      {"optimizer.max_skipped_steps", config.optimizer().max_skipped_steps(), 0, kMaxSteps},
      {"muon.newton_schulz_steps", config.optimizer().muon().newton_schulz_steps(), 1, 100},
      {"skip_spikes.window", config.optimizer().skip_spikes().window(), 2, 1 << 20},
      {"generate.max_tokens", config.generate().max_tokens(), 1, kMaxTokens},
  });
}

absl::Status CheckOptimizer(const config::Optimizer& optimizer) {
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({
      {"optimizer.learning_rate", optimizer.learning_rate()},
      {"optimizer.weight_decay", optimizer.weight_decay()},
      {"optimizer.max_grad_norm", optimizer.max_grad_norm()},
      {"optimizer.max_sample_grad_norm", optimizer.max_sample_grad_norm()},
      {"skip_spikes.deviations", optimizer.skip_spikes().deviations()},
  }));
  TESSERA_RETURN_IF_ERROR(CheckFractions({{"optimizer.beta1", optimizer.beta1()},
                                          {"optimizer.beta2", optimizer.beta2()},
                                          {"optimizer.ema_decay", optimizer.ema_decay()},
                                          {"muon.momentum", optimizer.muon().momentum()}}));
  for (const config::ParameterGroup& group : optimizer.groups()) {
    TESSERA_RETURN_IF_ERROR(
        CheckNotNegative({{"groups.weight_decay", group.weight_decay()},
                          {"groups.learning_rate_scale", group.learning_rate_scale()}}));
    if (group.frozen() && (group.has_weight_decay() || group.learning_rate_scale() != 1)) {
      return BadInput("optimizer.groups freezes \"", group.pattern(),
                      "\", which then takes no weight decay and no learning rate.");
    }
    if (group.has_optimizer() && (group.frozen() || !optimizer.has_muon())) {
      return BadInput(
          "optimizer.groups chooses an optimizer for \"", group.pattern(), "\", but ",
          group.frozen() ? "also freezes it." : "there is only one. Add optimizer { muon {} }.");
    }
    if (group.has_optimizer() && group.optimizer() == config::ParameterGroup::ADAMW &&
        optimizer.has_custom()) {
      return BadInput("optimizer.groups chooses ADAMW, which optimizer.custom has replaced.");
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

UpdateOptions UpdateOptionsFrom(const config::Config& config) {
  const config::Optimizer& optimizer = config.optimizer();
  UpdateOptions options{
      .weight_decay = optimizer.weight_decay(),
      .max_grad_norm = optimizer.max_grad_norm(),
      .has_bfloat16_state = optimizer.state_dtype() == config::Optimizer::BFLOAT16,
      .seed = config.seed(),
      .ema_decay = optimizer.ema_decay()};
  for (const config::ParameterGroup& group : optimizer.groups()) {
    options.groups.push_back(
        {group.pattern(),
         group.has_weight_decay() ? std::optional(group.weight_decay()) : std::nullopt,
         group.learning_rate_scale(),
         group.has_frozen() ? std::optional(group.frozen()) : std::nullopt});
    if (!group.has_optimizer()) continue;
    options.groups.back().uses_muon = group.optimizer() == config::ParameterGroup::MUON;
  }
  return options;
}

std::optional<MuonOptions> MuonOptionsFrom(const config::Optimizer& optimizer,
                                           const DataParallelOptions& engine, Kernels kernels) {
  if (!optimizer.has_muon()) return std::nullopt;
  const config::Muon& muon = optimizer.muon();
  return MuonOptions{.momentum = muon.momentum(),
                     .nesterov = muon.nesterov(),
                     .newton_schulz_steps = muon.newton_schulz_steps(),
                     .matches_adamw = muon.scale() == config::Muon::MATCH_ADAMW,
                     .dtype = engine.param_dtype.value(),
                     .kernels = kernels};
}

}  // namespace

absl::StatusOr<Settings> Settings::From(const config::Config& config) {
  TESSERA_RETURN_IF_ERROR(CheckCounts(config));
  TESSERA_RETURN_IF_ERROR(CheckOptimizer(config.optimizer()));
  TESSERA_ASSIGN_OR_RETURN(const WorldOptions world, WorldFrom(config));
  TESSERA_ASSIGN_OR_RETURN(const auto schedule, TrainingSchedule::Options::From(config));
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
      CheckNotNegative({{"generate.temperature", config.generate().temperature()},
                        {"loss.z_loss_weight", config.loss().z_loss_weight()},
                        {"loss.router_z_loss_weight", config.loss().router_z_loss_weight()}}));
  TESSERA_RETURN_IF_ERROR(
      CheckFractions({{"data.validation_share", config.data().validation_share()}}));
  const config::Optimizer& optimizer = config.optimizer();
  const config::Data& data = config.data();
  std::optional<int64_t> micro_size;
  if (data.has_micro_batch_size()) micro_size = data.micro_batch_size();
  // Any size is within `micro_batch_size`, which is only a limit.
  if (optimizer.max_sample_grad_norm() > 0) micro_size = 1;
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
      .batch = {data.global_batch_size(), micro_size, config.seed(), data.prefetch()},
      .update = UpdateOptionsFrom(config),
      .schedule = schedule,
      .muon = MuonOptionsFrom(optimizer, engine, kernels),
      .spikes = optimizer.has_skip_spikes()
                    ? std::optional(SpikeOptions{optimizer.skip_spikes().window(),
                                                 optimizer.skip_spikes().deviations()})
                    : std::nullopt,
      .max_sample_grad_norm = optimizer.max_sample_grad_norm(),
      .max_skipped_steps = optimizer.max_skipped_steps(),
      .max_seconds = max_seconds,
      .peak_flops_per_rank = peak,
      .checkpoint = checkpoint,
      .lora = lora,
      .loss = {beta, config.loss().z_loss_weight(), config.loss().router_z_loss_weight()}};
}

}  // namespace tessera
