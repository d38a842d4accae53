#include "tests/support/jobs.h"

#include <ATen/ATen.h>

#include "autograd/saved_tensors.h"
#include "parallel/status.h"
#include "trainer/families/built_ins.h"

namespace tessera {
namespace {

constexpr const char* kModel = R"pb(
  model {
    llama {
      vocab_size: 259
      dim: 14
      layers: 2
      heads: 4
      kv_heads: 2
      head_dim: 4
      ffn_dim: 9
      attention_bias: true
      mlp_bias: true
      init_std: 0.2
    }
  }
  data { sequence_length: 7 global_batch_size: 5 }
)pb";

}  // namespace

absl::StatusOr<MergedConfig> TinyConfig(const Texts& texts) {
  MergedConfig config;
  TESSERA_RETURN_IF_ERROR(config.MergeText(kModel, "the model"));
  for (const std::string& text : texts) TESSERA_RETURN_IF_ERROR(config.MergeText(text, "a case"));
  return config;
}

absl::StatusOr<Job> TryJob(World& world, const Texts& texts,
                           const std::function<void(Registry&)>& add, const InitialState& initial) {
  TESSERA_ASSIGN_OR_RETURN(const MergedConfig config, TinyConfig(texts));
  return TryJob(config, world, add, initial);
}

absl::StatusOr<Job> TryJob(const MergedConfig& config, World& world,
                           const std::function<void(Registry&)>& add, const InitialState& initial) {
  EnableSavedTensorHooks();
  Registry registry;
  AddBuiltIns(registry);
  if (add) add(registry);
  return Job::Create(config.config(), registry, world, Job::Purpose::kTrain, initial);
}

std::string Parallel(const std::string& fields) { return "parallelism { " + fields + " } "; }

std::string Fsdp(const std::string& fields) { return "parallelism { fsdp { " + fields + " } } "; }

std::string Tensor(const std::string& fields) {
  return "parallelism { tensor { " + fields + " } } ";
}

WholeTensors Gradients(World& world, const Texts& texts, int steps) {
  Job job = TryJob(world, texts).value();
  return Gradients(job, steps);
}

WholeTensors Gradients(Job& job, int steps) {
  Job::Result result = job.Read(job.Backpropagate().value()).value();
  for (int step = 1; step < steps; ++step) {
    job.Update();
    result = job.Read(job.Backpropagate().value()).value();
  }
  WholeTensors gradients = CollectWhole(job.engine(), DataParallelEngine::Quantity::kGradients);
  gradients["the loss"] = at::scalar_tensor(result.losses.total, at::kDouble);
  gradients["the norm"] = at::scalar_tensor(result.grad_norm, at::kDouble);
  for (const auto& [name, mean] : result.losses.terms) {
    gradients[name] = at::scalar_tensor(mean, at::kDouble);
  }
  return gradients;
}

}  // namespace tessera
