#include "trainer/prepare/fine_tuning.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <string>

#include "absl/strings/str_format.h"
#include "autograd/ops/matmul.h"
#include "base/files.h"
#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/data/tokens/open_files.h"
#include "trainer/families/data_files.h"
#include "trainer/job/initial_state.h"
#include "trainer/job/preflight.h"
#include "trainer/planner/prediction.h"
#include "trainer/prepare/hub.h"

namespace tessera {
namespace {

constexpr int64_t kLengthStep = 64;

int64_t LengthFor(const DataSummary& data, const Model& model) {
  constexpr int64_t kMinChatLength = 256;
  constexpr int64_t kTextLength = 2048;
  // A text's tail is left out, and should be a small part of it.
  constexpr int64_t kMinSamples = 8;
  int64_t length = std::max(kMinChatLength, RoundUp(data.longest_example - 1, kLengthStep));
  if (data.longest_example == 0) {
    length =
        std::min(kTextLength, data.shortest_text.value_or(kTextLength * kMinSamples) / kMinSamples);
    length =
        length > kLengthStep ? length / kLengthStep * kLengthStep : std::max<int64_t>(length, 1);
  }
  return std::min(length, model.max_length().value_or(length));
}

// As large as leaves the run a hundred steps, up to the size at which a step gains little more.
int64_t BatchFor(double samples, int64_t length) {
  constexpr double kMinSteps = 100;
  constexpr int64_t kMaxStepTokens = 1 << 16;
  const int64_t most = std::max<int64_t>(1, kMaxStepTokens / length);
  const double size = std::clamp(samples / kMinSteps, 1.0, static_cast<double>(most));
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
}

// The usual rates are those of models of width 4096. A narrower model takes a higher one.
double RateFor(const config::Config& config, const Model& model) {
  const bool is_dpo = config.loss().has_dpo();
  const double for_lora = is_dpo ? 1e-5 : 2e-4;
  const double usual = config.has_lora() ? for_lora : for_lora / 10;
  const auto width = static_cast<double>(ListParameters(model).at(0).sharding.whole_shape().back());
  return std::stod(absl::StrFormat("%.1e", usual * std::clamp(4096 / width, 0.5, 5.0)));
}

}  // namespace

bool IsFineTuning(const config::Config& config) {
  const std::string pretrained = WithHome(config.model().pretrained());
  if (config.model().from_scratch() || (pretrained.empty() && config.init().from().empty())) {
    return false;
  }
  if (config.has_lora() || config.loss().has_dpo() || IsHubId(pretrained) ||
      (!pretrained.empty() && IsPeftFolder(pretrained)) ||
      (!config.init().from().empty() && IsPeftFolder(WithHome(config.init().from())))) {
    return true;
  }
  return std::ranges::any_of(FindTrainingFiles(config.data()), IsUntokenized) &&
         HasTokenizerAt(pretrained.empty() ? WithHome(config.init().from()) : pretrained);
}

absl::StatusOr<Machines> Machines::Of(const World& world) {
  // What the planner does not count: libraries, fragmentation and communication buffers.
  constexpr double kMargin = 1.2;
  const at::Device device = world.device();
  const int64_t local_ranks = CeilDiv(world.size(), world.num_hosts());
  const auto fits = [device, local_ranks](int64_t bytes) {
    const auto needed = static_cast<int64_t>(kMargin * static_cast<double>(bytes));
    return device.is_cuda() ? needed <= cuda::MemoryBytes(device)
                            : HasFreeMemory(needed * local_ranks);
  };
  TESSERA_ASSIGN_OR_RETURN(const Hardware hardware,
                           Hardware::Load({device.is_cuda() ? "h100" : "cpu"}));
  return Machines{hardware, world.size(),
                  device.is_cuda() ? cuda::CapabilityOf(device) >= 80 : ops::CpuHasBFloat16Matmul(),
                  fits};
}

Machines Machines::Planned(const Hardware& hardware, int ranks) {
  return {hardware, ranks, hardware.capability() >= 80,
          [most = hardware.bytes_for_tensors()](int64_t bytes) { return bytes <= most; }};
}

absl::StatusOr<config::Config> ChooseRecipe(const config::Config& config, const Registry& registry,
                                            const DataSummary& data, const Machines& machines) {
  constexpr double kWarmupShare = 0.05;
  constexpr double kUsualFill = 0.85;
  TESSERA_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                           registry.MakeModel(config.model(), {}));
  config::Config chosen;
  if (model->input() != Model::Input::kTokens) return chosen;
  const config::Data& given = config.data();
  const int64_t length =
      given.has_sequence_length() ? given.sequence_length() : LengthFor(data, *model);
  if (!given.has_sequence_length()) chosen.mutable_data()->set_sequence_length(length);

  const double epochs = config.has_epochs() ? config.epochs() : 1;
  if (config.length_case() == config::Config::LENGTH_NOT_SET) chosen.set_epochs(epochs);
  const double tokens = config.has_tokens() ? config.tokens()
                                            : epochs * static_cast<double>(data.training_tokens) /
                                                  (data.longest_example > 0 ? kUsualFill : 1);
  const double samples = tokens / static_cast<double>(length);
  int64_t batch = given.global_batch_size();
  if (!given.has_global_batch_size() && samples > 0) {
    batch = BatchFor(samples, length);
    chosen.mutable_data()->set_global_batch_size(batch);
  }

  // Another optimizer's rates are unknown.
  const config::Optimizer& optimizer = config.optimizer();
  if (!optimizer.has_learning_rate() && !optimizer.has_custom()) {
    chosen.mutable_optimizer()->set_learning_rate(RateFor(config, *model));
  }
  if (optimizer.schedule().warmup_case() == config::Schedule::WARMUP_NOT_SET) {
    const double steps = config.has_steps() ? static_cast<double>(config.steps())
                                            : samples / static_cast<double>(batch);
    chosen.mutable_optimizer()->mutable_schedule()->set_warmup_steps(
        std::llround(std::min(kWarmupShare * steps, 100.0)));
  }
  if (!optimizer.schedule().has_decay()) {
    chosen.mutable_optimizer()->mutable_schedule()->set_decay(config::Schedule::LINEAR);
  }

  const config::Parallelism& parallelism = config.parallelism();
  if (machines.has_fast_bfloat16 && !parallelism.data().has_param_dtype() &&
      !parallelism.fsdp().has_mixed_precision()) {
    chosen.mutable_parallelism()->mutable_data()->set_param_dtype(config::BFLOAT16);
  }
  return chosen;
}

config::Config ChooseMemorySettings(const config::Config& config, const Registry& registry,
                                    const Machines& machines) {
  // More tokens at once would be no faster.
  const int64_t enough_tokens = machines.hardware.is_gpu() ? 1 << 14 : 1 << 11;
  config::Config chosen;
  const auto fits = [&] {
    config::Config trial = config;
    MergeOver(chosen, trial);
    const absl::StatusOr<Prediction> prediction = Prediction::Of(
        trial, registry, machines.hardware, {.ranks = machines.ranks, .max_micro_batches = 3});
    // The job itself reports a mistake in the config, and may do what the planner cannot.
    return !prediction.ok() || machines.fits(prediction->peak_bytes);
  };
  const config::Data& data = config.data();
  if (!data.has_micro_batch_size()) {
    const int64_t most =
        std::clamp<int64_t>(enough_tokens / data.sequence_length(), 1, data.global_batch_size());
    for (int64_t size = most; size > 0; size /= 2) {
      chosen.mutable_data()->set_micro_batch_size(size);
      if (fits()) return chosen;
    }
  } else if (fits()) {
    return chosen;
  }
  if (!config.recompute().has_every() && config.recompute().stages().empty() &&
      !config.parallelism().fsdp().has_activation_checkpointing()) {
    chosen.mutable_recompute()->set_every(1);
  }
  return chosen;
}

}  // namespace tessera
