#include "trainer/cli/job_facts.h"

#include <ATen/Parallel.h>

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "parallel/cuda/runtime.h"

namespace tessera {
namespace {

std::string Several(int64_t count, std::string_view noun) {
  return absl::StrCat(FormatCount(count), " ", noun, count == 1 ? "" : "s");
}

std::string Describe(const BatchSource& source) {
  return absl::StrCat(source.Describe(), ", ", Several(source.size(), "sample"), " of ",
                      source.tokens_per_sample(), " tokens");
}

std::vector<std::string_view> OptionsOf(const Settings& settings) {
  std::vector<std::string_view> options;
  if (!settings.layers.rules.empty()) options.emplace_back("a layer plan");
  if (settings.layers.async) options.emplace_back("asynchronous tensor parallelism");
  if (settings.stages.recompute_every > 0 || !settings.stages.recomputed.empty()) {
    options.emplace_back(settings.stages.mode.selective ? "selective recomputation"
                                                        : "recomputation");
  }
  return options;
}

}  // namespace

std::string DescribeShare(const World& world) {
  return world.device().is_cuda() ? "one " + cuda::NameOf(world.device())
                                  : Several(at::get_num_threads(), "thread");
}

Facts FactsOf(const Job& job, const World& world) {
  const Settings& settings = job.settings();
  const std::string share = DescribeShare(world);
  const int64_t all = job.CountParameters();
  const int64_t trainable = job.CountParameters(/*only_trainable=*/true);
  Facts facts = {
      {"Layout",
       absl::StrCat(job.DescribeLayout(), "; ", world.DescribeBackends(), "; ", share, " a rank")},
      {"Model", absl::StrCat(FormatCount(all), " parameters, ",
                             job.training() != nullptr && trainable < all
                                 ? FormatCount(trainable) + " of them trained, "
                                 : "",
                             "computing in ", FormatDtype(settings.engine.param_dtype.value()),
                             settings.layers.fp8 ? " and fp8" : "", ", reducing in ",
                             FormatDtype(settings.engine.reduce_dtype.value()))},
      {"Weights", job.weights_source().empty() ? "initial" : job.weights_source()}};
  facts.insert(facts.end(), job.kernels().begin(), job.kernels().end());
  if (!world.device().is_cpu() && settings.engine.param_dtype == at::kFloat) {
    facts.emplace_back("Slow",
                       "float32 leaves a GPU's tensor cores idle. Set parallelism { data { "
                       "param_dtype: BFLOAT16 } }.");
  }
  if (const auto options = OptionsOf(settings); !options.empty()) {
    facts.emplace_back("With", absl::StrJoin(options, ", "));
  }
  if (job.engine().device().is_cpu() &&
      (settings.engine.cpu_offload || settings.stages.offload_blocks)) {
    facts.emplace_back("Offload", "saves no memory, as the device is the CPU");
  }
  if (const Loader* const training = job.training()) {
    if (job.layout().pipeline_degree() > 1) {
      facts.emplace_back("Pipeline", job.runner().partition().Describe(
                                         static_cast<int>(training->micro_batches())));
    } else if (settings.stages.pipeline != PipelineOptions()) {
      facts.emplace_back("Pipeline", "none, as parallelism.pipeline.degree is 1");
    }
    facts.emplace_back("Data",
                       absl::StrCat(Describe(training->source()), ", ", settings.batch.global_size,
                                    " a step", settings.schedule.ramp ? " after a ramp" : ""));
  }
  const auto& [main, sets, choices] = job.validation().sources();
  if (main) facts.emplace_back("Validation", Describe(*main));
  for (const auto& [name, source] : sets) {
    facts.emplace_back("Validation", absl::StrCat(name, ": ", Describe(*source)));
  }
  for (const ChoiceSet& set : choices) {
    facts.emplace_back("Choices",
                       absl::StrCat(set.name(), ": ", Several(set.questions(), "question")));
  }
  return facts;
}

}  // namespace tessera
