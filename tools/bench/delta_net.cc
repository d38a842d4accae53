// Measures one Gated DeltaNet layer in bfloat16, forward and backward: how its time and memory grow
// with the sequence, and what a second core gains as a context-parallel rank.
//
//   tools/bazel run //tools/bench:delta_net -- [ROUNDS [TABLE]]
#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <memory>

#include "absl/strings/str_format.h"
#include "base/arena.h"
#include "models/layers/gated_delta_net.h"
#include "tests/support/ranks.h"
#include "tools/bench/turns.h"

namespace tessera {
namespace {

constexpr DeltaNetSizes kLayer{
    .dim = 512, .key_heads = 4, .value_heads = 8, .key_dim = 128, .value_dim = 128};

// A step makes its own input, so that the input counts toward its memory.
Step StepOfLayer(int64_t length, const Group& context = {}) {
  const auto layer = std::make_shared<GatedDeltaNet>(kLayer, DeltaNetGroups{.context = context});
  InitializeParameters(*layer, /*seed=*/1, at::kBFloat16);
  const at::Tensor some = at::randn({1, 64, kLayer.dim}, at::kBFloat16);
  return [=] {
    const at::Tensor x =
        some.repeat({1, context.LocalRange(length).size() / 64, 1}).requires_grad_();
    const Sharding held(x.sizes().vec());
    layer->forward(x, held, held, {length}).backward(x.detach());
    layer->zero_grad();
  };
}

// The arena's peak never falls, so the sizes go upward. The weights do not count.
void ReportGrowth(int rounds) {
  World alone;
  const std::vector<Step> steps = {StepOfLayer(4096), StepOfLayer(40960)};
  const int64_t at_rest = TensorBytes(at::kCPU);
  std::vector<double> peaks;
  for (const Step& step : steps) {
    step();
    peaks.push_back(static_cast<double>(PeakTensorBytes(at::kCPU) - at_rest) / (1 << 20));
  }
  const at::Tensor ms = TakeTurns(alone, steps, rounds);
  absl::PrintF("\n| | 4,096 tokens | 40,960 tokens | Growth |\n| --- | --- | --- | --- |\n");
  absl::PrintF("| Time, ms | %.0f | %.0f | %s |\n", Median(ms[0]), Median(ms[1]),
               Spread(ms[1] / ms[0]));
  absl::PrintF("| Peak of tensors, MiB | %.0f | %.0f | %.2f |\n", peaks[0], peaks[1],
               peaks[1] / peaks[0]);
}

// Shared cores slow each other down, so the control is half of the sequence on each, with no
// collective and nothing to correct.
void ReportContext(int rounds) {
  constexpr int64_t kLength = 8192;
  at::set_num_threads(1);
  RunOnRanks(2, kUnchecked, [&](World& world) {
    const at::Tensor ms =
        TakeTurns(world,
                  {world.rank() == 0 ? StepOfLayer(kLength) : Step([] {}), StepOfLayer(kLength / 2),
                   StepOfLayer(kLength, world.Everyone())},
                  rounds);
    if (world.rank() > 0) return;
    absl::PrintF(
        "\n| One rank, ms | Control, ms | Two ranks, ms | Speed-up | Over the control |\n"
        "| --- | --- | --- | --- | --- |\n");
    absl::PrintF("| %.0f | %.0f | %.0f | %s | %s |\n", Median(ms[0]), Median(ms[1]), Median(ms[2]),
                 Spread(ms[0] / ms[2]), Spread(ms[2] / ms[1]));
  });
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  // The tables run in the order of their names, and the one with memory must be the first.
  return tessera::PrintTables(
      {argv, static_cast<size_t>(argc)},
      {{"growth", tessera::ReportGrowth}, {"two_ranks", tessera::ReportContext}});
}
