#include "trainer/commands/eval.h"

#include <optional>

#include "absl/strings/str_format.h"
#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/job/origin.h"
#include "trainer/job/run_notes.h"
#include "trainer/report/pictures.h"

namespace tessera {

absl::Status Eval(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const std::optional<Checkpoint> checkpoint, call.FindCheckpoint());
  MergedConfig config = call.config;
  Origin origin;
  if (checkpoint) {
    TESSERA_ASSIGN_OR_RETURN(config, OverConfigOf(*checkpoint, config));
    TESSERA_ASSIGN_OR_RETURN(origin,
                             Origin::OfOwnRun(*checkpoint, config.config(), /*resumes=*/false));
  } else {
    TESSERA_RETURN_IF_ERROR(AddPretrainedFields(config, call.world.Everyone()));
    TESSERA_ASSIGN_OR_RETURN(origin, Origin::OfNewRun(config, call.world.Everyone()));
  }
  TESSERA_ASSIGN_OR_RETURN(
      Job job, CreateJob(config, call.registry, call.world, origin, Job::Purpose::kEvaluate));
  if (call.line.out) TESSERA_RETURN_IF_ERROR(call.LogInto(*call.line.out, "eval"));
  if (call.line.out && !checkpoint) {
    call.console.Say(absl::StrCat("There is no checkpoint in ", *call.line.out, "."));
  }
  call.Introduce(job);
  TESSERA_ASSIGN_OR_RETURN(const Losses losses, job.Validate());
  if (losses.terms.size() > 1) {
    for (const auto& [name, mean] : losses.terms) {
      call.console.Say(absl::StrFormat("%s %.6f", name, mean));
    }
  }
  call.console.Say(absl::StrFormat("validation loss %.6f", losses.total));
  const bool writes = call.line.out && call.world.rank() == 0;
  return Agree(
      call.world.Everyone(),
      writes ? WritePictures(*call.line.out, job.steps_done(), losses.pictures) : absl::OkStatus());
}

}  // namespace tessera
