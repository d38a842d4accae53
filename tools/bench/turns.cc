#include "tools/bench/turns.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <chrono>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/arena.h"
#include "tests/support/jobs.h"

namespace tessera {
namespace {

constexpr const char* kMedium = R"pb(
  model {
    llama {
      vocab_size: 256
      dim: 768
      layers: 8
      heads: 12
      kv_heads: 4
      head_dim: 64
      ffn_dim: 2048
      attention_bias: false
      mlp_bias: false
      init_std: 0.02
    }
  }
  data { sequence_length: 256 global_batch_size: 4 }
)pb";

}  // namespace

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

at::Tensor TakeTurns(World& world, const std::vector<Step>& sides, int rounds) {
  const at::Tensor times = at::zeros({std::ssize(sides), rounds + 1}, at::kDouble);
  for (int round = 0; round <= rounds; ++round) {
    for (int64_t side = 0; side < std::ssize(sides); ++side) {
      world.Everyone().Barrier();
      const double start = Now();
      sides[side]();
      world.Everyone().Barrier();
      times[side][round] = 1e3 * (Now() - start);
    }
  }
  return times.slice(1, 1);
}

double Median(const at::Tensor& values) { return values.quantile(0.5).item<double>(); }

std::string Spread(const at::Tensor& ratios) {
  return absl::StrFormat("%.2f (%.2f to %.2f)", Median(ratios),
                         ratios.quantile(0.25).item<double>(),
                         ratios.quantile(0.75).item<double>());
}

Step StepOf(const std::shared_ptr<Job>& job) {
  return [job] { TORCH_CHECK(job->Backpropagate().ok()); };
}

std::shared_ptr<Job> Llama(World& world, const std::string& text, const std::string& more) {
  return std::make_shared<Job>(TryJob(world, {kMedium, text, more}).value());
}

int PrintTables(std::span<char*> arguments, const std::map<std::string, void (*)(int)>& tables) {
  const size_t count = arguments.size();
  int rounds = 15;
  if (count > 3 || (count > 1 && (!absl::SimpleAtoi(arguments[1], &rounds) || rounds < 1)) ||
      (count > 2 && !tables.contains(arguments[2]))) {
    absl::FPrintF(stderr, "The arguments are [ROUNDS [TABLE]], with one of these tables:\n");
    for (const auto& [name, report] : tables) absl::FPrintF(stderr, "  %s\n", name);
    return 2;
  }
  UseArenaForTensors();
  for (const auto& [name, report] : tables) {
    if (count < 3 || name == arguments[2]) report(rounds);
  }
  return testing::Test::HasFailure() ? 1 : 0;
}

}  // namespace tessera
