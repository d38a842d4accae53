#include "tests/gpu/models.h"

#include "parallel/status.h"
#include "trainer/data/tokens/token_source.h"

namespace tessera {
namespace {

constexpr const char* kVerses =
    "One, two,\nbuckle my shoe;\nThree, four,\nknock at the door;\nFive, six,\npick up sticks;\n"
    "Seven, eight,\nlay them straight;\nNine, ten,\na big fat hen;\nEleven, twelve,\ndig and "
    "delve;\n";

TokenFile LinesOf(const std::string& text) {
  std::vector<int64_t> starts = {0};
  for (int64_t i = 1; i <= std::ssize(text); ++i) {
    if (text[i - 1] == '\n' || i == std::ssize(text)) starts.push_back(i);
  }
  const DataFile file = DataFile::InMemory("a text", text);
  const auto read = [starts](Range some) {
    return std::vector(starts.begin() + some.begin, starts.begin() + some.end);
  };
  return {.tokens = TokenArray(file, 0, std::ssize(text), {}),
          .examples = {{file, std::ssize(starts) - 1, read}}};
}

}  // namespace

absl::StatusOr<Job> TryAlignedJob(World& world, const Texts& texts, const std::string& text) {
  Texts all = {kAlignedLlama};
  all.insert(all.end(), texts.begin(), texts.end());
  TESSERA_ASSIGN_OR_RETURN(const MergedConfig config, TinyConfig(all));
  return TryJob(config, world, [&](Registry& registry) {
    if (config.config().model().has_evoformer()) return;
    registry.AddSource<config::Data>(
        [&](const config::Data& data, const SourceRequest& request) -> Registry::SourceOrError {
          if (request.validation) return nullptr;
          return MakeTokenSource({LinesOf(text.empty() ? kVerses : text)},
                                 {.sequence_length = data.sequence_length(),
                                  .shuffle_seed = 1,
                                  .pack = data.pack(),
                                  .truncate = true});
        });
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
