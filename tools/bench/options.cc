// Measures what recomputation, overlap and QK-norm gain and cost, and prints tables.
//
//   tools/bazel run //tools/bench:options -- [ROUNDS [TABLE]]
#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "models/layers/feed_forward.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tools/bench/slow_link.h"
#include "tools/bench/turns.h"

namespace tessera {
namespace {

constexpr int64_t kDim = 768;
constexpr int64_t kHidden = 2048;
constexpr int64_t kBatch = 4;
constexpr int64_t kLength = 256;
constexpr const char* kMostlyActivations = R"pb(
  model { llama { dim: 256 heads: 8 head_dim: 32 ffn_dim: 768 } }
  data { sequence_length: 512 }
)pb";

// What this thread spends in the products of linear layers.
double MatmulSeconds(const Step& step) {
  thread_local double seconds = 0;
  static constexpr auto kIsProduct = [](std::string_view name) {
    return name == "tessera::multiply";
  };
  seconds = 0;
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
        if (kIsProduct(op.name())) seconds -= Now();
        return nullptr;
      },
      [](const at::RecordFunction& op, at::ObserverContext*) {
        if (kIsProduct(op.name())) seconds += Now();
      }));
  step();
  at::removeCallback(handle);
  TORCH_CHECK(seconds > 0, "No product of the step was timed");
  return seconds;
}

Step FeedForwardStep(World& world, bool async) {
  const Group group = world.Everyone();
  const auto layer = std::make_shared<FeedForward>(kDim, kHidden, group);
  for (const auto& child : layer->children()) {
    if (async) dynamic_cast<Styled&>(*child).EnableAsync();
  }
  InitializeParameters(*layer, /*seed=*/1);
  const Sharding stream({kBatch, kLength, kDim}, group, Placement::Split(1));
  return [layer, stream, x = Distinct(stream.LocalShape()).to(at::kFloat).requires_grad_()] {
    layer->zero_grad();
    layer->forward(x, stream).backward(x.detach());
  };
}

void ReportRecomputation(int rounds) {
  absl::PrintF(
      "\n| Recomputation | Activations, MiB | Times fewer | Time, ms | Times as long |\n| --- | "
      "--- | --- | --- | --- |\n");
  RunOnRanks(1, kUnchecked, [&](World& world) {
    const std::vector<std::pair<std::string, std::string>> sides = {
        {"None", ""},
        {"Every block", "recompute { every: 1 }"},
        {"Every block, not reentrant",
         Fsdp("activation_checkpointing: true activation_checkpointing_reentrant: false")},
        {"Every second block", "recompute { every: 2 }"},
        {"Every block, selective", "recompute { every: 1 selective: true }"}};
    std::vector<std::shared_ptr<Job>> jobs;
    std::vector<Step> steps;
    steps.reserve(sides.size());
    for (const auto& [name, text] : sides) {
      steps.push_back(StepOf(jobs.emplace_back(Llama(world, kMostlyActivations, text))));
    }
    const at::Tensor ms = TakeTurns(world, steps, rounds);
    const auto mib = [&](int64_t side) {
      return static_cast<double>(jobs[side]->MeasureState().activations) / (1 << 20);
    };
    for (int64_t i = 0; i < std::ssize(sides); ++i) {
      absl::PrintF("| %s | %.0f | %.1f | %.0f | %s |\n", sides[i].first, mib(i), mib(0) / mib(i),
                   Median(ms[i]), Spread(ms[i] / ms[0]));
    }
  });
}

// A Qwen3 is a Llama with a QK-norm of each head, and an OLMo 2 has one over the whole projection.
void ReportQkNorm(int rounds) {
  absl::PrintF(
      "\n| Dtype | Llama, ms | Qwen3, times as long | OLMo 2 |\n| --- | --- | --- | --- |\n");
  for (const std::string dtype : {"FLOAT32", "BFLOAT16"}) {
    RunOnRanks(1, kUnchecked, [&](World& world) {
      std::vector<Step> steps;
      for (const std::string fields :
           {"", "qk_norm: PER_HEAD", "qk_norm: WHOLE norm_placement: AFTER"}) {
        steps.push_back(StepOf(Llama(world, "model { llama { " + fields + " } }",
                                     Parallel("data { param_dtype: " + dtype + " }"))));
      }
      const at::Tensor ms = TakeTurns(world, steps, rounds);
      absl::PrintF("| %s | %.0f | %s | %s |\n", dtype, Median(ms[0]), Spread(ms[1] / ms[0]),
                   Spread(ms[2] / ms[0]));
    });
  }
}

// Each case gives a step without overlap, or with it.
using Cases = std::vector<std::pair<std::string, std::function<Step(World&, bool)>>>;

Step TensorStep(World& world, bool async, const std::string& more = "") {
  return StepOf(Llama(world, Tensor(async ? "degree: 2 enable_async: true" : "degree: 2"), more));
}

void ReportSlowLink(int rounds) {
  absl::PrintF(
      "\n| Over a slow link | Free link, ms | Transfer, ms | Option off, ms | Option on, ms | "
      "Hidden, off | Hidden, on |\n| --- | --- | --- | --- | --- | --- | --- |\n");
  for (const auto& [name, make] :
       Cases{{"Async TP, a feed-forward layer", FeedForwardStep},
             {"Async TP, the whole model",
              [](World& world, bool on) { return TensorStep(world, on); }},
             {"FSDP prefetch", [](World& world, bool on) {
                return StepOf(Llama(
                    world, on ? "" : Fsdp("forward_prefetch: false backward_prefetch: NONE")));
              }}}) {
    SlowLink link;
    const auto body = [&](World& world) {
      const Step off = make(world, false);
      const Step on = make(world, true);
      off();
      // The link is set anew in each round, as the speed of a shared machine drifts.
      std::vector<double> matmuls;
      const Step free = [&] {
        link.set_seconds_a_byte(0);
        const int64_t before = link.bytes_sent();
        matmuls.push_back(MatmulSeconds(off));
        world.Everyone().Barrier();
        if (world.rank() == 0) {
          link.set_seconds_a_byte(matmuls.back() / static_cast<double>(link.bytes_sent() - before));
        }
      };
      const at::Tensor ms = TakeTurns(world, {free, off, on}, rounds);
      const at::Tensor transfer = 1e3 * at::tensor(matmuls, at::kDouble).slice(0, 1);
      const auto hidden = [&](int64_t side) { return Spread(1 - (ms[side] - ms[0]) / transfer); };
      if (world.rank() > 0) return;
      absl::PrintF("| %s | %.0f | %.0f | %.0f | %.0f | %s | %s |\n", name, Median(ms[0]),
                   Median(transfer), Median(ms[1]), Median(ms[2]), hidden(1), hidden(2));
    };
    RunOnRanks(2, kUnchecked, body, /*host_of=*/nullptr, link.AsStandIn());
  }
}

void ReportSharedMemory(int rounds) {
  absl::PrintF(
      "\n| On shared memory | Plain TP, ms | Async TP, ms | Speed-up |\n| --- | --- | --- | --- "
      "|\n");
  for (const auto& [name, make] :
       Cases{{"A feed-forward layer", FeedForwardStep},
             {"The whole model", [](World& world, bool on) { return TensorStep(world, on); }},
             {"The whole model, bfloat16", [](World& world, bool on) {
                return TensorStep(world, on, Fsdp("mixed_precision: DEFAULT"));
              }}}) {
    RunOnRanks(2, kUnchecked, [&](World& world) {
      const at::Tensor ms = TakeTurns(world, {make(world, false), make(world, true)}, rounds);
      if (world.rank() > 0) return;
      absl::PrintF("| %s | %.0f | %.0f | %s |\n", name, Median(ms[0]), Median(ms[1]),
                   Spread(ms[0] / ms[1]));
    });
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  return tessera::PrintTables({argv, static_cast<size_t>(argc)},
                              {{"qk_norm", tessera::ReportQkNorm},
                               {"recompute", tessera::ReportRecomputation},
                               {"shared_memory", tessera::ReportSharedMemory},
                               {"slow_link", tessera::ReportSlowLink}});
}
