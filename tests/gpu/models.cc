#include "tests/gpu/models.h"

#include "autograd/random.h"
#include "parallel/status.h"

namespace tessera {

absl::StatusOr<Job> TryAlignedJob(World& world, const Texts& texts, const std::string& text) {
  Texts all = {kAlignedLlama};
  all.insert(all.end(), texts.begin(), texts.end());
  TESSERA_ASSIGN_OR_RETURN(const MergedConfig config, TinyConfig(all));
  absl::StatusOr<Job> job = TryJob(config, world, [&](Registry& registry) {
    if (!config.config().model().has_evoformer()) AddLinesAsExamples(registry, text);
  });
  if (!job.ok()) return job;
  // An adapter whose B is still 0 would hide most faults.
  for (const auto& [name, region, values] : job->engine().State()) {
    if (!name.ends_with("lora_B.weight")) continue;
    values.detach().view(-1).copy_(RandomNormal({1, name}, region.box, region.elements) / 10);
  }
  return job;
}

std::vector<double> TakeSteps(Job& job, int steps) {
  std::vector<double> losses;
  for (int step = 0; step < steps; ++step) {
    losses.push_back(job.Read(job.Backpropagate().value()).value().losses.total);
    job.Update();
  }
  return losses;
}

std::string KernelsOf(const Job& job) { return FormatFacts(job.kernels()); }

}  // namespace tessera
