// A user's own trainer binary, with all that a Registry takes, and faults to switch on.
#include <ATen/ATen.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>

#include "models/layers/linear.h"
#include "models/llama/llama.h"
#include "tests/e2e/toy.pb.h"
#include "tests/support/tampered_model.h"
#include "trainer/trainer_main.h"

namespace tessera {
namespace {

constexpr int64_t kFeatures = 3;

LossTerm ErrorTerm() {
  return {.name = "error", .count = [](const Batch& batch) { return batch.at("x").size(0); }};
}

class Net final : public Model {
 public:
  Net(toy::Net config, Group group)
      : config_(std::move(config)),
        group_(std::move(group)),
        gain_(AddParameter("gain", Sharding({kFeatures}), {.mean = 1})),
        up_(register_module(
            "up", std::make_shared<ColumnParallelLinear>(kFeatures, config_.width(), group_,
                                                         LinearOptions{.init_std = 0.5}))),
        down_(register_module("down",
                              std::make_shared<RowParallelLinear>(config_.width(), 1, group_))) {
    if (config_.counts()) count_ = register_buffer("count", at::zeros({1}, at::kLong));
  }

  std::vector<Stage> Stages() override {
    const auto net = [this](const auto&, const MicroBatch& batch) {
      return Stage::Output{{Error(batch)}};
    };
    const auto loss = [](const auto& x, const MicroBatch&) {
      return Stage::Output{.loss_sums = {{"error", x[0]}}};
    };
    return {{"net", parameters(), net, /*is_block=*/false, buffers()}, {"loss", {}, loss}};
  }

  std::vector<LossTerm> LossTerms() const override { return {ErrorTerm()}; }

 private:
  at::Tensor Error(const MicroBatch& batch) const {
    TORCH_CHECK(!config_.has_throw_at_step() || batch.step != config_.throw_at_step() ||
                    group_.rank() + 1 < group_.size(),
                "The toy broke");
    if (config_.has_dawdle_at_step() && batch.step == config_.dawdle_at_step() &&
        group_.rank() + 1 == group_.size()) {
      std::this_thread::sleep_for(std::chrono::seconds(2));
    }
    const at::Tensor x = batch.tensors.at("x").to(gain_.dtype());
    const Sharding held(x.sizes().vec(), group_,
                        config_.skip_copy() ? Placement::Copied() : Placement::Replicated());
    const at::Tensor error =
        (down_->forward(up_->forward(x * gain_, held).tanh()) - x.sum(1, /*keepdim=*/true))
            .square()
            .sum();
    const bool poisoned = config_.has_nan_from_step() && batch.step >= config_.nan_from_step() &&
                          batch.step < config_.healed_at_step() && batch.first_sample > 0;
    if (count_.defined()) count_.add_(1);
    return poisoned ? error * std::nan("") : error;
  }

  toy::Net config_;
  Group group_;
  at::Tensor gain_;
  at::Tensor count_;
  std::shared_ptr<ColumnParallelLinear> up_;
  std::shared_ptr<RowParallelLinear> down_;
};

class Plain final : public Model {
 public:
  explicit Plain(const toy::Plain& config)
      : net_(register_module("net", torch::nn::Sequential(torch::nn::Linear(kFeatures, 8),
                                                          torch::nn::Dropout(config.dropout()),
                                                          torch::nn::Linear(8, 1)))) {}

  std::vector<Stage> Stages() override {
    const auto run = [this](const auto&, const MicroBatch& batch) {
      const at::Tensor x = batch.tensors.at("x").to(parameters()[0].dtype());
      return Stage::Output{.loss_sums = {{"error", (net_->forward(x) - 1).square().sum()}}};
    };
    return {{"net", parameters(), run}};
  }

  std::vector<LossTerm> LossTerms() const override { return {ErrorTerm()}; }

 private:
  torch::nn::Sequential net_;
};

std::shared_ptr<Model> MakeFlakyLlama(const toy::FlakyLlama& config, const ModelLayout& layout) {
  const auto run = [config](const Stage& stage, const auto& inputs, const MicroBatch& batch) {
    Stage::Output output = stage.run(inputs, batch);
    for (auto& [name, sum] : output.loss_sums) {
      if (std::filesystem::exists(config.nan_while()) ||
          std::filesystem::remove(config.nan_once())) {
        sum = sum * std::nan("");
      }
    }
    return output;
  };
  LlamaOptions options;
  options.dim = 32;
  options.layers = 2;
  options.heads = 2;
  options.dropout = 0.1;
  return std::make_shared<TamperedModel>(MakeLlama(options, layout).value(), run);
}

class Waves final : public BatchSource {
 public:
  explicit Waves(int64_t size) : size_(size) {}

  int64_t size() const override { return size_; }
  absl::StatusOr<Batch> Read(Range positions) const override {
    const at::Tensor samples = at::arange(positions.begin, positions.end) % size_;
    return Batch{{"x", at::outer(samples, at::arange(1, kFeatures + 1)).to(at::kDouble).sin()}};
  }
  int64_t tokens_per_sample() const override { return kFeatures; }
  std::string Describe() const override { return "waves"; }

 private:
  int64_t size_;
};

class Momentum final : public Optimizer {
 public:
  explicit Momentum(double decay) : decay_(decay) {}

  std::vector<std::string> StateNames() const override { return {"momentum"}; }
  void Step(const OptimizerStep& step, const std::vector<ParameterUpdate>& updates) override {
    for (const ParameterUpdate& update : updates) {
      update.state[0].mul_(decay_).add_(update.gradient).add_(update.weight, step.weight_decay);
      update.weight.sub_(update.state[0], step.learning_rate);
    }
  }

 private:
  double decay_;
};

void Rename(StoredTensors& stored, const std::string& from, const std::string& to) {
  stored.tensors[to] = stored.tensors.extract(from).mapped();
}

void AddForeign(Registry& registry) {
  const auto make = [](const toy::Foreign& config, const ModelLayout& layout) {
    toy::Net net;
    net.set_width(config.width());
    return std::make_shared<Net>(net, layout.tensor);
  };
  ModelHooks<toy::Foreign> hooks;
  hooks.export_model = [](const toy::Foreign& config, ExportedModel& exported) {
    exported.config = {{"n_hidden", config.width()}};
    Rename(exported.weights, "gain", "gamma");
    return absl::OkStatus();
  };
  hooks.import_config = [](const Json& json, const std::string&, toy::Foreign& config) {
    config.set_width(json.value("n_hidden", 0));
    return json.contains("n_hidden");
  };
  hooks.import_weights = [](const toy::Foreign&, ImportedWeights& weights) {
    Rename(weights.stored, "gamma", "gain");
    return absl::OkStatus();
  };
  hooks.open_data = [](const toy::Foreign&, const SourceRequest&) {
    return std::make_unique<Waves>(24);
  };
  registry.AddModel<toy::Foreign>(make, hooks);
}

// If the working folder has "steps.txt", the last rank adds each step to it, and fails at step 3.
absl::Status ListStep(const StepMetrics& metrics, const Group& everyone) {
  if (everyone.rank() + 1 < everyone.size() || !std::filesystem::exists("steps.txt")) {
    return absl::OkStatus();
  }
  std::ofstream("steps.txt", std::ios::app) << metrics.ToJson().dump() << "\n";
  return metrics.step == 3 ? absl::AbortedError("The callback has had enough.") : absl::OkStatus();
}

Registry ToyRegistry() {
  Registry registry;
  AddForeign(registry);
  registry.AddStepCallback(ListStep);
  registry.AddOptimizer<toy::Momentum>([](const toy::Momentum& config, Kernels) {
    return std::make_shared<Momentum>(config.decay());
  });
  registry.AddModel<toy::Net>([](const toy::Net& config, const ModelLayout& layout) {
    return std::make_shared<Net>(config, layout.tensor);
  });
  registry.AddModel<toy::Plain>(
      [](const toy::Plain& config, const ModelLayout&) { return std::make_shared<Plain>(config); });
  registry.AddModel<toy::FlakyLlama>(MakeFlakyLlama);
  registry.AddSource<toy::Waves>([](const toy::Waves& config, const SourceRequest&) {
    return std::make_unique<Waves>(config.samples());
  });
  return registry;
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) { return tessera::TrainerMain(argc, argv, tessera::ToyRegistry()); }
