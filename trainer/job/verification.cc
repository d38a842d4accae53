#include "trainer/job/verification.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/format.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/config/messages.h"
#include "trainer/job/comparison.h"
#include "trainer/job/rounding_errors.h"
#include "trainer/job/shared_routing.h"

namespace tessera {
namespace {

constexpr int64_t kSteps = 3;
constexpr int kJitterDraws = 3;
constexpr int kConfirmingDraws = 12;
constexpr double kLayoutTolerance = 1e-9;
constexpr const char* kLoss = "the loss";
constexpr const char* kFloat64 = "parallelism { data { param_dtype: FLOAT64 } }";

MergedConfig With(MergedConfig config, std::string_view text) {
  const absl::Status merged = config.MergeText(text, "verify");
  TORCH_CHECK(merged.ok(), merged.message());
  return config;
}

MergedConfig OnOneRank(MergedConfig config) {
  for (const auto& [field, value] : Flatten(config.config().parallelism())) {
    if (field.ends_with("degree") || field == "data.num_replicas" ||
        field == "fsdp.process_group") {
      config.Clear("parallelism." + field);
    }
  }
  return config;
}

MergedConfig WithoutFp8(MergedConfig config) {
  if (!config.config().fp8().enabled()) return config;
  for (const char* const field :
       {"fp8.enabled", "fp8.skip_modules", "parallelism.fsdp.te_shard_fp8_weight",
        "parallelism.fsdp.te_checkpoint_wrapper"}) {
    config.Clear(field);
  }
  return config;
}

// An fp8 scale covers a micro-batch, whose samples depend on the layout.
bool RoundToFp8Alike(const config::Config& a, const config::Config& b) {
  return a.fp8().enabled() == b.fp8().enabled() &&
         std::ranges::equal(a.fp8().skip_modules(), b.fp8().skip_modules()) &&
         !a.data().has_micro_batch_size() && !b.data().has_micro_batch_size();
}

// Takes a step, and returns its loss and, on the ranks that `keep` them, its gradients.
absl::StatusOr<WholeTensors> TakeStep(Job& job, bool keep) {
  TESSERA_ASSIGN_OR_RETURN(const Job::Step step, job.Backpropagate());
  TESSERA_ASSIGN_OR_RETURN(const Job::Result result, job.Read(step));
  WholeTensors tensors = CollectWhole(job.engine(), DataParallelEngine::Quantity::kGradients, keep);
  tensors[kLoss] = at::scalar_tensor(result.losses.total, at::kDouble);
  job.Update();
  return tensors;
}

// Takes a step of a one-rank float64 job from `weights`, each perturbed at random by a relative
// amount of up to `jitter`.
absl::StatusOr<WholeTensors> TakeStepFrom(const WholeTensors& weights, double jitter,
                                          at::Generator& random, Job& job) {
  for (const auto& [name, region, values] : job.engine().State()) {
    if (!weights.contains(name)) continue;  // It is a buffer.
    const at::Tensor part =
        weights.at(name).flatten().slice(0, region.elements.begin, region.elements.end);
    values.detach().view(-1).copy_(
        at::empty(part.sizes(), at::kDouble).uniform_(1 - jitter, 1 + jitter, random) * part);
  }
  return TakeStep(job, /*keep=*/true);
}

std::string DescribeLargest(int64_t step, const std::map<std::string, double>& differences) {
  const auto largest =
      std::ranges::max_element(differences, {}, [](const auto& entry) { return entry.second; });
  return absl::StrFormat("step %d  largest relative difference %.1e, in %s", step, largest->second,
                         largest->first);
}

absl::Status JudgeLayout(int64_t step, const std::map<std::string, double>& differences) {
  std::string list;
  for (const auto& [name, difference] : differences) {
    if (difference > kLayoutTolerance) {
      absl::StrAppendFormat(&list, "\n  %.1e  %s", difference, name);
    }
  }
  if (list.empty()) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("At step %d these differ by more than %.0e:%s", step,
                                             kLayoutTolerance, list));
}

// The relative size of the jitter. For bfloat16 it is the largest error of one rounding. That
// serves fp8 too, where any small difference flips quantized values. In float32 the errors of long
// sums dominate, and they are far above one rounding.
double Roundoff(const Settings& settings) {
  const bool is_coarse = settings.layers.fp8 || settings.engine.param_dtype == at::kBFloat16 ||
                         settings.engine.reduce_dtype == at::kBFloat16;
  return std::ldexp(1, is_coarse ? -8 : -14);
}

std::string DescribeArithmetic(const Job& job) {
  const Settings& settings = job.settings();
  return absl::StrCat(FormatDtype(settings.engine.param_dtype.value()),
                      settings.layers.fp8 ? " and fp8" : "", ", with ",
                      settings.kernels == Kernels::kFast ? "our" : "ATen's", " kernels");
}

struct PrecisionCheck {
  absl::Status Step(const Verifier& verifier) {
    const Group everyone = verifier.world.Everyone();
    const bool judges = reference.has_value();
    WholeTensors weights =
        CollectWhole(job.engine(), DataParallelEngine::Quantity::kWeights, judges);
    // The reference starts from the rounded weights that the model computes with. The small updates
    // that only the master weights hold all point downhill, and would change the gradients far more
    // than jitter of their size does.
    for (auto& [name, weight] : weights)
      weight = weight.to(job.settings().engine.param_dtype.value());
    routing.Clear();
    TESSERA_RETURN_IF_ERROR(
        Agree(everyone, reference ? TakeReferenceSteps(weights, *reference) : absl::OkStatus()));
    routing.Share(everyone);
    TESSERA_ASSIGN_OR_RETURN(const WholeTensors actual, TakeStep(job, judges));
    if (!judges) return absl::OkStatus();
    errors.AddActual(actual);
    verifier.say(DescribeLargest(job.steps_done(), RelativeDifferences(actual, errors.exact())));
    return absl::OkStatus();
  }

  absl::Status TakeReferenceSteps(const WholeTensors& weights, Job& one_rank) {
    const Job::Snapshot before = one_rank.TakeSnapshot();
    TESSERA_ASSIGN_OR_RETURN(WholeTensors exact, TakeStepFrom(weights, 0, random, one_rank));
    errors.StartStep(std::move(exact));
    for (int draw = 0; draw < draws; ++draw) {
      one_rank.RollBack(before);
      TESSERA_ASSIGN_OR_RETURN(const WholeTensors jittered,
                               TakeStepFrom(weights, errors.roundoff(), random, one_rank));
      errors.AddJittered(jittered);
    }
    return absl::OkStatus();
  }

  Job job;
  int draws;                     // Of jitter, at each step.
  std::optional<Job> reference;  // On the first rank.
  SharedRouting routing;
  RoundingErrors errors{Roundoff(job.settings())};
  at::Generator random = at::detail::createCPUGenerator();
};

// The result is empty on all ranks but the first.
absl::StatusOr<RoundingErrors> MeasureErrors(const Verifier& verifier, const MergedConfig& config,
                                             int draws) {
  World alone = verifier.world.Alone();
  // Fewer steps would not tell a fault from chance.
  const MergedConfig own = With(config, absl::StrCat("steps: ", kSteps));
  TESSERA_ASSIGN_OR_RETURN(Job job, verifier.make_job(own, verifier.world));
  PrecisionCheck check{std::move(job), draws};
  check.routing.Attach(check.job.runner());
  const auto add_reference = [&]() -> absl::StatusOr<std::string> {
    TESSERA_ASSIGN_OR_RETURN(Job reference,
                             verifier.make_job(With(OnOneRank(own), kFloat64), alone));
    check.routing.Attach(check.reference.emplace(std::move(reference)).runner());
    verifier.say(absl::StrCat("Now ", check.job.DescribeLayout(), " in ",
                              DescribeArithmetic(check.job), ", against 1 rank in float64:"));
    return "";
  };
  TESSERA_RETURN_IF_ERROR(FromFirstRank(verifier.world.Everyone(), add_reference).status());
  while (check.job.steps_done() < kSteps) TESSERA_RETURN_IF_ERROR(check.Step(verifier));
  return std::move(check.errors);
}

absl::Status JudgePrecision(const RoundingErrors& errors) {
  std::string list;
  for (const auto& [name, fault] : errors.FindFaults()) {
    absl::StrAppend(&list, "\n  ", name, ": ", fault);
  }
  if (list.empty()) return absl::OkStatus();
  return absl::InternalError("These differ from float64 by more than rounding:" + list);
}

}  // namespace

absl::Status Verifier::CheckLayout(const MergedConfig& config,
                                   const std::optional<MergedConfig>& other,
                                   const std::function<absl::Status(const Job&)>& on_start) const {
  MergedConfig own = With(config, kFloat64);
  MergedConfig against = With(other ? *other : OnOneRank(config), kFloat64);
  if (!RoundToFp8Alike(own.config(), against.config())) {
    own = WithoutFp8(own);
    against = WithoutFp8(against);
  }
  TESSERA_ASSIGN_OR_RETURN(Job job, make_job(own, world));
  const Group everyone = world.Everyone();
  const bool judges = world.rank() == 0;
  World alone = world.Alone();
  std::optional<Job> reference;
  const auto make_reference = [&]() -> absl::Status {
    TESSERA_ASSIGN_OR_RETURN(Job made, make_job(against, other ? world : alone));
    reference.emplace(std::move(made));
    return absl::OkStatus();
  };
  TESSERA_RETURN_IF_ERROR(Agree(everyone, other || judges ? make_reference() : absl::OkStatus()));
  TESSERA_RETURN_IF_ERROR(on_start(job));
  if (judges && reference) {
    say(absl::StrCat("Against:    ", reference->DescribeLayout(), ", in float64"));
    if (other ? ToText(registry.WithDefaults(against.config())) ==
                    ToText(registry.WithDefaults(own.config()))
              : world.size() == 1) {
      say("Both sides are the same, so this shows only that the run repeats.");
    }
  }
  bool has_loss = false;
  while (job.steps_done() < std::min(kSteps, job.last_step())) {
    TESSERA_ASSIGN_OR_RETURN(const WholeTensors actual, TakeStep(job, judges));
    has_loss |= actual.at(kLoss).item<double>() != 0;
    const absl::StatusOr<WholeTensors> wanted =
        reference ? TakeStep(*reference, judges) : WholeTensors();
    absl::Status status = wanted.status();
    if (judges && status.ok()) {
      const std::map<std::string, double> differences = RelativeDifferences(actual, *wanted);
      say(DescribeLargest(job.steps_done(), differences));
      status = JudgeLayout(job.steps_done(), differences);
    }
    TESSERA_RETURN_IF_ERROR(Agree(everyone, status));
  }
  if (!has_loss) {
    return BadInput(
        "These steps had no target, and so show nothing. Raise data.global_batch_size.");
  }
  if (judges)
    say(absl::StrFormat("The loss and all gradients agree within %.0e.", kLayoutTolerance));
  return absl::OkStatus();
}

absl::Status Verifier::CheckPrecision(const MergedConfig& config) const {
  if (config.config().parallelism().data().param_dtype() == config::FLOAT64) {
    return absl::OkStatus();
  }
  const bool judges = world.rank() == 0;
  TESSERA_ASSIGN_OR_RETURN(RoundingErrors errors, MeasureErrors(*this, config, kJitterDraws));
  if (!Agree(world.Everyone(), JudgePrecision(errors)).ok()) {
    // A few draws now and then underestimate the rounding of one of many tensors. The errors stay
    // those of the first run, since a fault such as a race may not come again.
    if (judges) say("Some seem to differ, so their rounding is measured more closely.");
    TESSERA_ASSIGN_OR_RETURN(const RoundingErrors closer,
                             MeasureErrors(*this, config, kConfirmingDraws));
    errors.UseJitterOf(closer);
    TESSERA_RETURN_IF_ERROR(Agree(world.Everyone(), JudgePrecision(errors)));
  }
  if (!judges) return absl::OkStatus();
  say("The loss and all gradients differ only by rounding.");
  if (const int64_t unclear = errors.CountUnclear(); unclear > 0) {
    say(absl::StrCat("But rounding alone moves ", unclear, " of these ", errors.exact().size(),
                     " by over a tenth, which would hide a small fault there."));
  }
  return absl::OkStatus();
}

}  // namespace tessera
