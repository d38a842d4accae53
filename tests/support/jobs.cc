#include "tests/support/jobs.h"

#include <ATen/ATen.h>

#include "autograd/saved_tensors.h"
#include "parallel/status.h"
#include "trainer/data/tokens/token_source.h"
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

constexpr const char* kVerses =
    "One, two,\nbuckle my shoe;\nThree, four,\nknock at the door;\nFive, six,\npick up sticks;\n"
    "Seven, eight,\nlay them straight;\nNine, ten,\na big fat hen;\nEleven, twelve,\ndig and "
    "delve;\n";

TokenFile LinesOf(const std::string& text, bool are_pairs) {
  std::vector<int64_t> starts = {0};
  for (int64_t i = 1; i <= std::ssize(text); ++i) {
    if (text[i - 1] == '\n' || i == std::ssize(text)) starts.push_back(i);
  }
  const DataFile file = DataFile::InMemory("a text", text);
  const auto read = [starts](Range some) {
    return std::vector(starts.begin() + some.begin, starts.begin() + some.end);
  };
  return {.tokens = TokenArray(file, 0, std::ssize(text), {}),
          .examples = {{file, std::ssize(starts) - 1, read}},
          .has_pairs = are_pairs};
}

}  // namespace

void AddLinesAsExamples(Registry& registry, const std::string& text) {
  registry.AddSource<config::Data>(
      [text](const config::Data& data, const SourceRequest& request) -> Registry::SourceOrError {
        if (request.validation) return nullptr;
        return MakeTokenSource(
            {LinesOf(text.empty() ? kVerses : text, request.wants_pairs)},
            {.sequence_length = data.sequence_length(),
             .shuffle_seed = 1,
             .pack = data.pack(),
             .long_examples = data.split() ? LongExamples::kSplit : LongExamples::kTruncate});
      });
}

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
  const config::Data& data = config.config().data();
  if (data.pack() && data.files().empty() && data.sources().empty()) AddLinesAsExamples(registry);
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
