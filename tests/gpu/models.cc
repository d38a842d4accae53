#include "tests/gpu/models.h"

#include "parallel/status.h"

namespace tessera {

absl::StatusOr<Job> TryAlignedJob(World& world, const Texts& texts, const std::string& text) {
  Texts all = {kAlignedLlama};
  all.insert(all.end(), texts.begin(), texts.end());
  TESSERA_ASSIGN_OR_RETURN(const MergedConfig config, TinyConfig(all));
  return TryJob(config, world, [&](Registry& registry) {
    if (!config.config().model().has_evoformer()) AddLinesAsExamples(registry, text);
  });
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
