#include "trainer/job/generation.h"

#include <ATen/ATen.h>

#include <limits>

#include "autograd/random.h"
#include "models/kv_cache.h"
#include "parallel/status.h"

namespace tessera {
namespace {

// Adding Gumbel noise and taking the maximum samples from the softmax.
int64_t ChooseToken(const at::Tensor& logits, const SamplingOptions& options, int64_t position) {
  at::Tensor scores = logits.flatten().to(at::kCPU, at::kDouble);
  if (options.temperature > 0) {
    const Range all{0, scores.numel()};
    const at::Tensor uniform = RandomUniform(
        {options.seed, "generate", static_cast<uint64_t>(position)}, {{all.end}, {all}}, all);
    scores = scores / options.temperature - uniform.to(at::kDouble).log().neg().log();
  }
  return scores.argmax().item<int64_t>();
}

}  // namespace

absl::Status CheckPrompt(const Model& model, const TokenIds& prompt) {
  if (!model.generates()) return BadInput("This kind of model cannot generate text.");
  if (prompt.empty()) return BadInput("A prompt must have at least one token.");
  if (const std::optional<int64_t> most = model.max_length(); most && std::ssize(prompt) > *most) {
    return BadInput("A prompt has ", prompt.size(), " tokens, but the model has learned only ",
                    *most, " positions.");
  }
  for (const int64_t token : prompt) {
    if (const std::optional<int64_t> size = model.vocab_size(); size && token >= *size) {
      return BadInput("A prompt has the token ", token, ", but the model's vocab_size is ", *size,
                      ".");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenIds> Continue(Runner& runner, const Group& everyone, const TokenIds& prompt,
                                  const SamplingOptions& options) {
  TESSERA_RETURN_IF_ERROR(CheckPrompt(runner.model(), prompt));
  const int64_t max_length =
      runner.model().max_length().value_or(std::numeric_limits<int64_t>::max());
  const int64_t end = std::ssize(prompt) + options.max_tokens;
  TokenIds tokens = prompt;
  KvCache cache;
  for (int64_t length = std::ssize(prompt); length < end && length <= max_length; ++length) {
    const at::Tensor fresh = at::tensor(at::IntArrayRef(tokens).slice(cache.length)).unsqueeze(0);
    const at::Tensor logits =
        runner.Predict({{.tensors = {{"tokens", fresh}}, .most_samples = 1, .cache = &cache}})[0];
    // Only the last pipeline stage has the logits, and any stage may have found the cache outdated.
    const at::Tensor news =
        at::tensor({logits.defined() ? ChooseToken(logits, options, length) : -1,
                    int64_t{length >= cache.max_length ? 1 : 0}});
    everyone.AllReduce(news, ReduceOp::kMax);
    const auto token = news[0].item<int64_t>();
    if (options.stop_ids.contains(token)) break;
    tokens.push_back(token);
    cache.length = length;
    if (news[1].item<bool>()) cache = {};
  }
  return TokenIds(tokens.begin() + std::ssize(prompt), tokens.end());
}

}  // namespace tessera
