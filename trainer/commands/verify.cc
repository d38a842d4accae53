#include "trainer/commands/verify.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "models/layers/mixture_of_experts.h"
#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/base/format.h"
#include "trainer/config/messages.h"
#include "trainer/job/comparison.h"
#include "trainer/job/origin.h"

namespace tessera {
namespace {

constexpr int64_t kSteps = 3;
constexpr double kLooseTolerance = 0.3;

bool HasExperts(const torch::nn::Module& module) {
  return dynamic_cast<const MixtureOfExperts*>(&module) != nullptr ||
         std::ranges::any_of(module.children(),
                             [](const auto& child) { return HasExperts(*child); });
}

// Well above rounding, and well below the least fault, which is a missing share of a sum.
double Tolerance(const config::Config& config, bool has_experts) {
  const DataParallelOptions engine = EngineOptionsFrom(config).value();
  // A last bit may change how fp8 rounds, and so may the other samples of a micro-batch.
  if (config.fp8().enabled() &&
      (engine.param_dtype != at::kDouble || config.data().has_micro_batch_size())) {
    return kLooseTolerance;
  }
  if (engine.param_dtype == at::kDouble) return 1e-9;
  if (engine.param_dtype != at::kBFloat16 && engine.reduce_dtype != at::kBFloat16) return 1e-3;
  return has_experts ? kLooseTolerance : 0.1;
}

absl::StatusOr<Job> NewJob(MergedConfig config, const Registry& registry, World& world) {
  TESSERA_RETURN_IF_ERROR(AddPretrainedFields(config, world.Everyone()));
  TESSERA_ASSIGN_OR_RETURN(const Origin origin, Origin::OfNewRun(config, world.Everyone()));
  return CreateJob(config, registry, world, origin);
}

absl::StatusOr<MergedConfig> OwnConfig(const Invocation& call) {
  MergedConfig config = call.config;
  if (config.WhereSet("parallelism.data.param_dtype") != "--set" &&
      config.WhereSet("parallelism.data.reduce_dtype") != "--set" &&
      config.WhereSet("parallelism.fsdp.mixed_precision") != "--set") {
    TESSERA_RETURN_IF_ERROR(
        config.MergeText("parallelism { data { param_dtype: FLOAT64 } }", "verify"));
  }
  return config;
}

absl::StatusOr<MergedConfig> ReferenceConfig(const Invocation& call, MergedConfig config) {
  if (call.line.againsts.empty()) {
    for (const std::string field :
         {"data.num_replicas", "data.shard_degree", "fsdp.data_parallel_replicate_degree",
          "fsdp.data_parallel_shard_degree", "fsdp.process_group", "tensor.degree",
          "tensor.tensor_parallel_degree", "axial.degree", "context.degree", "pipeline.degree",
          "expert.degree", "expert.tensor_degree", "expert.data_degree", "o_proj.tensor_degree",
          "o_proj.data_degree", "mlp.tensor_degree", "mlp.data_degree", "lm_head.tensor_degree",
          "lm_head.data_degree"}) {
      config.Clear("parallelism." + field);
    }
  }
  for (const std::string& text : call.line.againsts) {
    TESSERA_RETURN_IF_ERROR(config.MergeText(text, "--against"));
  }
  for (const std::string field : {"device", "parallelism.backend", "parallelism.checked",
                                  "parallelism.timeout_seconds", "steps", "epochs"}) {
    if (config.WhereSet(field) == "--against") {
      return BadInput("--against: ", field, " is shared by both sides. Give it in --set.");
    }
  }
  return config;
}

// On the first rank, which has the tensors.
absl::Status Judge(const std::map<std::string, double>& differences, double tolerance, int64_t step,
                   Console& console) {
  const auto worst =
      std::ranges::max_element(differences, {}, [](const auto& entry) { return entry.second; });
  console.Say(absl::StrFormat("step %d  largest relative difference %.1e, in %s", step,
                              worst->second, worst->first));
  std::string list;
  for (const auto& [name, difference] : differences) {
    if (difference > tolerance) absl::StrAppendFormat(&list, "\n  %.1e  %s", difference, name);
  }
  if (list.empty()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("At step %d these differ by more than %.0e:%s", step, tolerance, list));
}

// Takes a step, and gives its gradients and its loss.
absl::StatusOr<WholeTensors> TakeStep(Job& job, bool keep) {
  TESSERA_ASSIGN_OR_RETURN(const Job::Step step, job.Backpropagate());
  TESSERA_ASSIGN_OR_RETURN(const Job::Result result, job.Read(step));
  WholeTensors tensors = CollectWhole(job.engine(), DataParallelEngine::Quantity::kGradients, keep);
  tensors["the loss"] = at::scalar_tensor(result.losses.total, at::kDouble);
  job.Update();
  return tensors;
}

absl::Status CompareStep(const Invocation& call, Job& job, std::optional<Job>& reference,
                         double tolerance) {
  const bool judges = call.world.rank() == 0;
  TESSERA_ASSIGN_OR_RETURN(const WholeTensors actual, TakeStep(job, judges));
  const absl::StatusOr<WholeTensors> wanted =
      reference ? TakeStep(*reference, judges) : WholeTensors();
  absl::Status status = wanted.status();
  if (judges && status.ok()) {
    // A flipped bit or choice then moves a small gradient as far as a large one.
    const auto differences = tolerance == kLooseTolerance
                                 ? RelativeDifferences(actual, *wanted, 0.1)
                                 : RelativeDifferences(actual, *wanted);
    status = Judge(differences, tolerance, job.steps_done(), call.console);
  }
  return Agree(call.world.Everyone(), status);
}

}  // namespace

absl::Status Verify(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const MergedConfig config, OwnConfig(call));
  TESSERA_ASSIGN_OR_RETURN(const MergedConfig other, ReferenceConfig(call, config));
  TESSERA_ASSIGN_OR_RETURN(Job job, NewJob(config, call.registry, call.world));

  World alone = call.world.Alone();
  const bool on_all_ranks = !call.line.againsts.empty();
  std::optional<Job> reference;
  absl::Status created;
  if (on_all_ranks || call.world.rank() == 0) {
    absl::StatusOr<Job> made = NewJob(other, call.registry, on_all_ranks ? call.world : alone);
    created = made.status();
    if (made.ok()) reference.emplace(*std::move(made));
  }
  TESSERA_RETURN_IF_ERROR(Agree(call.world.Everyone(), created));
  if (call.line.out) TESSERA_RETURN_IF_ERROR(call.LogInto(*call.line.out, "verify"));
  call.Introduce(job);
  if (reference) {
    call.console.Say(absl::StrCat("Against:    ", reference->DescribeLayout(), ", in ",
                                  FormatDtype(reference->settings().engine.param_dtype.value())));
  }

  if (on_all_ranks ? ToText(other.WithDefaults()) == ToText(config.WithDefaults())
                   : call.world.size() == 1) {
    call.console.Say("Both sides are the same, so this shows only that the run repeats.");
  }

  const bool has_experts = HasExperts(job.runner().model());
  const double tolerance =
      std::max(Tolerance(config.config(), has_experts), Tolerance(other.config(), has_experts));
  if (tolerance == kLooseTolerance) {
    call.console.Say(
        "Here rounding can flip an fp8 value or the choice of an expert, so the bound is loose. It "
        "is tight in float64, for fp8 without data.micro_batch_size.");
  }
  while (job.steps_done() < std::min(kSteps, job.last_step())) {
    TESSERA_RETURN_IF_ERROR(CompareStep(call, job, reference, tolerance));
  }
  call.console.Say(absl::StrFormat("The loss and all gradients agree within %.0e.", tolerance));
  return absl::OkStatus();
}

}  // namespace tessera
