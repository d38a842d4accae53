#include <filesystem>
#include <optional>

#include "absl/strings/str_format.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/cli/commands.h"
#include "trainer/report/out_folder.h"
#include "trainer/report/pictures.h"

namespace tessera {

absl::Status Eval(const Invocation& call) {
  TESSERA_ASSIGN_OR_RETURN(const Invocation::Loaded loaded, call.Load(Job::Purpose::kEvaluate));
  const auto& [checkpoint, prepared] = loaded;
  TESSERA_ASSIGN_OR_RETURN(Job job, CreateJob(prepared.config, call.registry, call.world,
                                              prepared.initial, Job::Purpose::kEvaluate));
  // Logs and pictures go only into a run's folder, never into a checkpoint or the checkpoint
  // directory.
  const std::filesystem::path out = call.line.out.value_or("");
  const bool writes = checkpoint && checkpoint->folder().parent_path() == CheckpointsIn(out);
  if (writes) TESSERA_RETURN_IF_ERROR(call.LogInto(out, "eval"));
  call.Introduce(job, prepared.facts);
  TESSERA_ASSIGN_OR_RETURN(const Validation::Result result, job.Validate());
  const Losses& losses = result.losses;
  for (const std::string& line : DescribeScores(result.scores)) call.console.Say(line);
  if (job.runner().model().LossTerms().size() > 1) {
    for (const auto& [name, mean] : losses.terms) {
      call.console.Say(absl::StrFormat("%s %.6f", name, mean));
    }
  }
  if (const std::optional<double> perplexity = PerplexityOf(losses.terms)) {
    call.console.Say(absl::StrFormat("perplexity %.6g", *perplexity));
  }
  if (losses.primary) call.console.Say(absl::StrFormat("validation loss %.6f", *losses.primary));
  return Agree(call.world.Everyone(),
               writes && call.world.rank() == 0
                   ? WritePictures(out / kEvalPicturesFolder, job.steps_done(), losses.pictures)
                   : absl::OkStatus());
}

}  // namespace tessera
