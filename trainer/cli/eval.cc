#include <filesystem>
#include <optional>

#include "absl/strings/str_format.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/cli/commands.h"
#include "trainer/job/initial_state.h"
#include "trainer/job/run_notes.h"
#include "trainer/job/stored_model.h"
#include "trainer/report/out_folder.h"
#include "trainer/report/pictures.h"

namespace tessera {

absl::Status Eval(const Invocation& call) {
  MergedConfig config = call.config;
  std::optional<Checkpoint> checkpoint;
  InitialState initial;
  if (call.line.out) {
    TESSERA_ASSIGN_OR_RETURN(checkpoint, call.FindCheckpoint());
    TESSERA_ASSIGN_OR_RETURN(config, OverConfigOf(*checkpoint, config, call.registry));
    TESSERA_ASSIGN_OR_RETURN(
        initial, InitialState::OfOwnRun(*checkpoint, config.config(), /*resumes=*/false));
  } else {
    TESSERA_RETURN_IF_ERROR(AddStoredModelFields(config, call.registry, call.world.Everyone()));
    TESSERA_ASSIGN_OR_RETURN(initial,
                             InitialState::OfNewRun(config, call.registry, call.world.Everyone()));
  }
  TESSERA_ASSIGN_OR_RETURN(
      Job job, CreateJob(config, call.registry, call.world, initial, Job::Purpose::kEvaluate));
  // Logs and pictures go only into a run's folder, never into a checkpoint or the checkpoint
  // directory.
  const std::filesystem::path out = call.line.out.value_or("");
  const bool writes = checkpoint && checkpoint->folder().parent_path() == CheckpointsIn(out);
  if (writes) TESSERA_RETURN_IF_ERROR(call.LogInto(out, "eval"));
  call.Introduce(job);
  TESSERA_ASSIGN_OR_RETURN(const Losses losses, job.Validate());
  if (job.runner().model().LossTerms().size() > 1) {
    for (const auto& [name, mean] : losses.terms) {
      call.console.Say(absl::StrFormat("%s %.6f", name, mean));
    }
  }
  call.console.Say(absl::StrFormat("validation loss %.6f", losses.primary.value()));
  return Agree(call.world.Everyone(),
               writes && call.world.rank() == 0
                   ? WritePictures(out / kEvalPicturesFolder, job.steps_done(), losses.pictures)
                   : absl::OkStatus());
}

}  // namespace tessera
