#include <optional>
#include <string>

#include "parallel/status.h"
#include "trainer/cli/commands.h"
#include "trainer/job/verification.h"

namespace tessera {
namespace {

absl::StatusOr<std::optional<MergedConfig>> OtherSide(const Invocation& call) {
  if (call.line.againsts.empty()) return std::nullopt;
  MergedConfig config = call.config;
  for (const std::string& text : call.line.againsts) {
    TESSERA_RETURN_IF_ERROR(config.MergeText(text, "--against"));
  }
  for (const std::string field :
       {"device", "parallelism.backend", "parallelism.checked", "parallelism.timeout_seconds",
        "deterministic", "steps", "epochs"}) {
    if (config.WhereSet(field) == "--against") {
      return BadInput("--against: ", field, " is shared by both sides. Give it in --set.");
    }
  }
  return config;
}

}  // namespace

absl::Status Verify(const Invocation& call) {
  const auto make_job = [&](MergedConfig config, World& world) -> absl::StatusOr<Job> {
    // No CUDA graph: verify overrides expert routing from the host, and changes the weights between
    // steps.
    TESSERA_RETURN_IF_ERROR(config.MergeText("cuda_graph: false", "verify"));
    TESSERA_ASSIGN_OR_RETURN(const Prepared prepared,
                             Prepared::NewRun(config, call.registry, world, Job::Purpose::kTrain));
    return CreateJob(prepared.config, call.registry, world, prepared.initial);
  };
  const auto introduce = [&](const Job& job) {
    if (call.line.out) TESSERA_RETURN_IF_ERROR(call.LogInto(*call.line.out, "verify"));
    call.Introduce(job);
    return absl::OkStatus();
  };
  const Verifier verifier{call.world, call.registry, make_job,
                          [&](const std::string& line) { call.console.Say(line); }};
  TESSERA_ASSIGN_OR_RETURN(const std::optional<MergedConfig> other, OtherSide(call));
  TESSERA_RETURN_IF_ERROR(verifier.CheckLayout(call.config, other, introduce));
  TESSERA_RETURN_IF_ERROR(verifier.CheckPrecision(call.config));
  return other ? verifier.CheckPrecision(*other) : absl::OkStatus();
}

}  // namespace tessera
