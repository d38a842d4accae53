// Measures what a second core gains as a pipeline stage or an expert rank.
//
//   tools/bazel run //tools/bench:mesh -- [ROUNDS [TABLE]]
#include <ATen/ATen.h>

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tools/bench/turns.h"
#include "trainer/pipeline/schedule.h"

namespace tessera {
namespace {

// The step on the first rank only, while the other core is idle. Shared cores slow each other down,
// so each table has a control: that step on both at once, with no collective.
Step OnFirst(const World& world, const Step& step) {
  return world.rank() == 0 ? step : [] {};
}

void ReportPipeline(int rounds) {
  constexpr int kMicroBatches = 8;
  const std::string batch = absl::StrFormat(
      "model { llama { layers: 4 } } data { sequence_length: 128 global_batch_size: %d "
      "micro_batch_size: 1 }",
      kMicroBatches);
  absl::PrintF(
      "\n| Schedule | One rank, ms | Control, ms | Two stages, ms | Over the prediction | The same "
      "from the control |\n| --- | --- | --- | --- | --- | --- |\n");
  RunOnRanks(2, kUnchecked, [&](World& world) {
    const std::vector<std::tuple<std::string, std::string, std::vector<Actions>>> schedules = {
        {"1F1B", "ONE_F_ONE_B", OneForwardOneBackward({2, 1, kMicroBatches})},
        {"GPipe", "GPIPE", GPipe({2, 1, kMicroBatches})},
        {"Interleaved 1F1B", "INTERLEAVED_1F1B", OneForwardOneBackward({2, 2, kMicroBatches})}};
    World alone;
    const Step whole = StepOf(Llama(alone, batch));
    std::vector<Step> steps = {OnFirst(world, whole), whole};
    for (const auto& [name, field, work] : schedules) {
      steps.push_back(
          StepOf(Llama(world, batch, Parallel("pipeline { degree: 2 schedule: " + field + " }"))));
    }
    const at::Tensor ms = TakeTurns(world, steps, rounds);
    for (int64_t i = 0; world.rank() == 0 && i < std::ssize(schedules); ++i) {
      const auto& [name, field, work] = schedules[i];
      const at::Tensor over = ms[i + 2] * 2 * (1 - PipelineSchedule::Create(work)->bubble);
      absl::PrintF("| %s | %.0f | %.0f | %.0f | %s | %s |\n", name, Median(ms[0]), Median(ms[1]),
                   Median(ms[i + 2]), Spread(over / ms[0]), Spread(over / ms[1]));
    }
  });
}

// These steps have their updates, as the load evens out only in training. One rank's work does not
// depend on the load.
void ReportExperts(int rounds) {
  constexpr int kWarmUp = 100;
  const std::string model = R"pb(
    model {
      llama {
        dim: 256
        layers: 4
        heads: 8
        head_dim: 32
        ffn_dim: 768
        moe { experts: 8 }
      }
    }
    data { sequence_length: 128 global_batch_size: 8 })pb";
  absl::PrintF(
      "\n| Expert degree 2, from step | Busiest expert's load | One rank, ms | Control, ms | Two "
      "ranks, ms | Speed-up | The same from the control |\n| --- | --- | --- | --- | --- | --- | "
      "--- |\n");
  RunOnRanks(2, kUnchecked, [&](World& world) {
    World alone;
    const std::shared_ptr<Job> one = Llama(alone, model);
    const std::shared_ptr<Job> two = Llama(world, model, Parallel("expert { degree: 2 }"));
    double load = 0;
    const auto train = [&load](const std::shared_ptr<Job>& job) -> Step {
      return [&load, job] {
        load = job->Read(job->Backpropagate().value())->losses.terms.at("busiest_expert_load");
        job->Update();
      };
    };
    for (const int done : {0, kWarmUp}) {
      while (two->steps_done() < done) train(two)();
      const int64_t first = two->steps_done() + 2;
      const at::Tensor ms =
          TakeTurns(world, {OnFirst(world, train(one)), train(one), train(two)}, 2 * rounds);
      if (world.rank() > 0) continue;
      absl::PrintF("| %d | %.1f | %.0f | %.0f | %.0f | %s | %s |\n", first, load, Median(ms[0]),
                   Median(ms[1]), Median(ms[2]), Spread(ms[0] / ms[2]), Spread(ms[1] / ms[2]));
    }
  });
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  return tessera::PrintTables(
      {argv, static_cast<size_t>(argc)},
      {{"pipeline", tessera::ReportPipeline}, {"experts", tessera::ReportExperts}});
}
