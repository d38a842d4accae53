// Measures what a second core gains as a pipeline stage, an expert rank or a member of a ring.
//
//   tools/bazel run //tools/bench:mesh -- [ROUNDS [TABLE]]
#include <ATen/ATen.h>

#include <array>
#include <chrono>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "autograd/ring_attention.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tools/bench/slow_link.h"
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

// The share of a step for which the stages wait for each other, on average.
void ReportBubble(int rounds) {
  absl::PrintF(
      "\n| Micro-batches | 1F1B, ms | Zero-bubble, ms | Idle, 1F1B | Idle, zero-bubble | Ratio |\n"
      "| --- | --- | --- | --- | --- | --- |\n");
  for (const int micro_batches : {4, 8}) {
    RunOnRanks(2, kUnchecked, [&](World& world) {
      const std::string batch = absl::StrFormat(
          "model { llama { layers: 4 } } data { sequence_length: 256 global_batch_size: %d "
          "micro_batch_size: 1 }",
          micro_batches);
      std::array<std::vector<double>, 2> waits;
      std::vector<Step> steps;
      for (const std::string schedule : {"ONE_F_ONE_B", "ZERO_BUBBLE"}) {
        const Step step = StepOf(
            Llama(world, batch, Parallel("pipeline { degree: 2 schedule: " + schedule + " }")));
        steps.emplace_back([step, &own = waits[steps.size()]] {
          const std::chrono::nanoseconds before = TimeWaitedForPeers();
          step();
          own.push_back(
              std::chrono::duration<double, std::milli>(TimeWaitedForPeers() - before).count());
        });
      }
      const at::Tensor ms = TakeTurns(world, steps, rounds);
      const at::Tensor waited = at::stack({at::tensor(waits[0]), at::tensor(waits[1])}).slice(1, 1);
      world.Everyone().AllReduce(waited);
      const at::Tensor idle = waited / 2 / ms;
      if (world.rank() > 0) return;
      absl::PrintF("| %d | %.0f | %.0f | %.3f | %.3f | %s |\n", micro_batches, Median(ms[0]),
                   Median(ms[1]), Median(idle[0]), Median(idle[1]), Spread(idle[1] / idle[0]));
    });
  }
}

// Attention alone, over a link on which its transfers take a given share of its own time.
void ReportRing(int rounds) {
  constexpr int64_t kLength = 4096;
  absl::PrintF(
      "\n| Transfers over computation | Free link, ms | Transfers, ms | Slow link, ms | Hidden |\n"
      "| --- | --- | --- | --- | --- |\n");
  for (const double share : {0.5, 1.0}) {
    SlowLink link;
    const auto body = [&](World& world) {
      const ContextGroups groups{.ring = world.GroupOf("ring", {0, 1})};
      Tensors qkv;
      for (const int64_t heads : {12, 4, 4})
        qkv.push_back(at::randn({1, kLength / 2, heads, 64}).requires_grad_());
      const Step step = [&] {
        const at::Tensor y = RingAttention(qkv[0], qkv[1], qkv[2], groups.ring,
                                           groups.RingParts(kLength), Kernels::kFast, {}, {});
        y.backward(y.detach());
      };
      // The link is set anew in each round, as the speed of a shared machine drifts.
      const Step free = [&] {
        link.set_seconds_a_byte(0);
        const int64_t before = link.bytes_sent();
        const double start = Now();
        step();
        world.Everyone().Barrier();
        if (world.rank() > 0) return;
        link.set_seconds_a_byte(share * (Now() - start) /
                                static_cast<double>(link.bytes_sent() - before));
      };
      const at::Tensor ms = TakeTurns(world, {free, step}, rounds);
      if (world.rank() > 0) return;
      absl::PrintF("| %.1f | %.0f | %.0f | %.0f | %s |\n", share, Median(ms[0]),
                   share * Median(ms[0]), Median(ms[1]),
                   Spread(1 - (ms[1] - ms[0]) / (share * ms[0])));
    };
    RunOnRanks(2, kUnchecked, body, /*host_of=*/nullptr, link.AsStandIn());
  }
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
  return tessera::PrintTables({argv, static_cast<size_t>(argc)},
                              {{"pipeline", tessera::ReportPipeline},
                               {"bubble", tessera::ReportBubble},
                               {"ring", tessera::ReportRing},
                               {"experts", tessera::ReportExperts}});
}
