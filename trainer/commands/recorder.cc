#include "trainer/commands/recorder.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/config/messages.h"
#include "trainer/report/log.h"
#include "trainer/report/pictures.h"

namespace tessera {

Recorder::Recorder(const Invocation& call, const Job& job, Checkpoints checkpoints, RunNotes notes)
    : call_(call), job_(job), checkpoints_(std::move(checkpoints)), notes_(std::move(notes)) {}

absl::StatusOr<Recorder> Recorder::Start(const Invocation& call, const std::string& folder,
                                         const Job& job, Checkpoints checkpoints, RunNotes notes) {
  if (job.settings().checkpoint.enabled) {
    const absl::Status prepared = checkpoints.Prepare(job.State());
    if (absl::IsFailedPrecondition(prepared)) {
      return BadInput(
          prepared.message(),
          " Set parallelism.fsdp.state_dict_type to \"full\", and load_monolith_rank0_only.");
    }
    if (!prepared.ok()) {
      return call.config.Locate(
          BadInput(job.settings().checkpoint.options.rules.empty() ? "" : "fsdp.save_planner: ",
                   prepared.message()));
    }
  }
  Recorder recorder(call, job, std::move(checkpoints), std::move(notes));
  recorder.folder_ = folder;
  absl::Status started;
  if (call.world.rank() == 0) {
    absl::StatusOr<RunRecord> record =
        RunRecord::Start(folder, ToText(recorder.notes_.config), job.steps_done());
    started = record.status();
    if (record.ok()) recorder.record_ = *std::move(record);
  }
  TESSERA_RETURN_IF_ERROR(Agree(call.world.Everyone(), started));
  return recorder;
}

absl::Status Recorder::Add(const StepMetrics& metrics, const Pictures& pictures) {
  absl::Status status = record_ ? record_->Add(metrics) : absl::OkStatus();
  if (record_ && status.ok()) status = WritePictures(folder_, metrics.step, pictures);
  return Agree(call_.world.Everyone(), status);
}

absl::Status Recorder::Save(bool background) {
  const absl::Time start = absl::Now();
  TESSERA_RETURN_IF_ERROR(Wait());
  const CheckpointSettings& settings = job_.settings().checkpoint;
  if (!settings.enabled || job_.steps_done() == notes_.step) return absl::OkStatus();
  notes_.step = job_.steps_done();
  notes_.position = job_.position();
  notes_.skipped_in_a_row = job_.skipped_in_a_row();
  saving_ = settings.NameFor(job_.position() / job_.source().size(), notes_.step);
  // Or a crash of the host could leave a checkpoint without the metrics that lead up to it.
  absl::Status saved = Agree(call_.world.Everyone(), record_ ? record_->Sync() : absl::OkStatus());
  if (saved.ok()) {
    saved = background ? checkpoints_.StartSave(job_.State(), notes_.ToNotes(), saving_)
                       : checkpoints_.Save(job_.State(), notes_.ToNotes(), saving_);
  }
  Log(absl::StrFormat("Saving step %d held up training for %.4f s.", notes_.step,
                      absl::ToDoubleSeconds(absl::Now() - start)));
  return background && saved.ok() ? saved : Conclude(saved);
}

absl::Status Recorder::Wait() { return saving_.empty() ? failure_ : Conclude(checkpoints_.Wait()); }

absl::Status Recorder::Conclude(const absl::Status& saved) {
  const std::string folder = CheckpointsIn(folder_) / std::exchange(saving_, "");
  if (saved.ok()) {
    call_.console.Say("Saved " + folder);
  } else {
    failure_ = absl::UnavailableError(absl::StrCat(
        "Stopped, as saving step ", notes_.step, " failed. ", saved.message(),
        "\nThe newest complete checkpoint, if there is one, is still there to resume from."));
  }
  return failure_;
}

}  // namespace tessera
