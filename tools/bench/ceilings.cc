// Measures a step against its matrix products alone, and shared memory against Gloo.
//
//   tools/bazel run //tools/bench:ceilings -- [ROUNDS [TABLE]]
#include <ATen/ATen.h>
#include <sys/resource.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "autograd/ops/matmul.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"
#include "tools/bench/turns.h"

namespace tessera {
namespace {

// The three products of each of a rank's linear layers. Layers of one shape share their tensors.
Step ProductsOf(const Job& job, int64_t tokens, at::ScalarType dtype) {
  std::map<std::vector<int64_t>, int> shapes;
  for (const Parameter& parameter : job.engine().parameters()) {
    const std::vector<int64_t> shape = parameter.sharding.LocalShape();
    if (shape.size() == 2 && parameter.name != "model.embed_tokens.weight") ++shapes[shape];
  }
  std::vector<std::pair<int, Tensors>> layers;
  for (const auto& [shape, count] : shapes) {
    const auto draw = [&](int64_t rows, int64_t columns) {
      return at::rand({rows, columns}, dtype);
    };
    layers.push_back(
        {count, {draw(tokens, shape[1]), draw(shape[0], shape[1]), draw(tokens, shape[0])}});
  }
  return [layers] {
    for (const auto& [count, tensors] : layers) {
      const auto& [x, weight, dy] = std::tie(tensors[0], tensors[1], tensors[2]);
      for (int i = 0; i < count; ++i) {
        for (const auto& [a, b] : ops::Terms{{x, weight.t()}, {dy, weight}, {dy.t(), x}}) {
          ops::Multiply(at::empty({a.size(0), b.size(1)}, a.options()), {{a, b}}, Kernels::kFast);
        }
      }
    }
  };
}

int64_t PageFaults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

void ReportCell(const std::string& layout, at::ScalarType dtype, int rounds) {
  RunOnRanks(2, kUnchecked, [&](World& world) {
    const std::shared_ptr<Job> job =
        Llama(world, "model { llama { vocab_size: 32000 } }",
              Parallel(absl::StrFormat("data { name: %s param_dtype: %s } tensor { degree: %d }",
                                       layout == "DDP" ? "DDP" : "FSDP",
                                       dtype == at::kFloat ? "FLOAT32" : "BFLOAT16",
                                       layout == "TP" ? 2 : 1)));
    std::vector<int64_t> faults;
    const Step train = [&] {
      const int64_t before = PageFaults();
      job->Read(job->Backpropagate().value()).value();
      job->Update();
      faults.push_back(PageFaults() - before);
    };
    const int64_t tokens = layout == "TP" ? 1024 : 512;
    const at::Tensor ms = TakeTurns(world, {train, ProductsOf(*job, tokens, dtype)}, rounds);
    if (world.rank() > 0) return;
    absl::PrintF("| %s | %s | %.0f | %.0f | %s | %.0f |\n", layout, c10::getDtypeNames(dtype).first,
                 Median(ms[0]), Median(ms[1]), Spread(ms[1] / ms[0]),
                 Median(at::tensor(faults).to(at::kDouble)));
  });
}

void ReportMatmuls(int rounds) {
  absl::PrintF(
      "\n| Medium cell | Dtype | Step, ms | Its matmuls alone, ms | Their share | "
      "Page faults a step |\n| --- | --- | --- | --- | --- | --- |\n");
  for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat}) {
    for (const char* layout : {"DDP", "FSDP", "TP"}) ReportCell(layout, dtype, rounds);
  }
}

void ReportCollectives(int rounds) {
  absl::PrintF("\n| Call | Shared memory, ms | Gloo, ms | Speed-up |\n| --- | --- | --- | --- |\n");
  const auto store = c10::make_intrusive<c10d::HashStore>();
  RunOnRanks(2, kUnchecked, [&](World& world) {
    RunAsRank(store, world.rank(), 2, {.backend = BackendKind::kGloo}, [&](World& gloo) {
      constexpr int64_t kLarge = (64 << 20) / sizeof(float);
      const at::Tensor small = at::zeros({(4 << 10) / sizeof(float)});
      const at::Tensor large = at::zeros({kLarge});
      const std::vector<std::tuple<const char*, int, std::function<void(const Group&)>>> calls = {
          {"All-reduce of 4 KiB", 200, [&](const Group& group) { group.AllReduce(small); }},
          {"Gather to 64 MiB", 2,
           [&](const Group& group) { group.StartAllGatherInPlace(large).Wait(); }},
          {"Reduce-scatter of 64 MiB", 2,
           [&](const Group& group) { group.ReduceScatter(large, 0); }}};
      for (const auto& [name, count, call] : calls) {
        const auto on = [&](const Group& group) -> Step {
          return [&, group] {
            for (int i = 0; i < count; ++i) call(group);
          };
        };
        const at::Tensor ms =
            TakeTurns(world, {on(world.Everyone()), on(gloo.Everyone())}, rounds) / count;
        if (world.rank() > 0) continue;
        absl::PrintF("| %s | %.3g | %.3g | %s |\n", name, Median(ms[0]), Median(ms[1]),
                     Spread(ms[1] / ms[0]));
      }
    });
  });
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  return tessera::PrintTables(
      {argv, static_cast<size_t>(argc)},
      {{"products", tessera::ReportMatmuls}, {"collectives", tessera::ReportCollectives}});
}
