// Decides when a training run saves, and which checkpoints to keep or set aside if the run
// diverges.
//
// The methods are collectives, except for Confirm and the const ones.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "trainer/checkpoint/checkpoints.h"
#include "trainer/data/data_hashes.h"
#include "trainer/job/job.h"
#include "trainer/job/run_context.h"
#include "trainer/job/run_notes.h"

namespace tessera {

class Saver {
 public:
  // `notes` describe the job as it starts, and `resumed` is the checkpoint that it starts from.
  Saver(const RunContext& context, const Job& job, const DataHashes& hashes,
        Checkpoints checkpoints, std::filesystem::path folder, RunNotes notes,
        const std::optional<Checkpoint>& resumed);

  // Reports, before training starts, the errors that would make the first save fail.
  absl::Status Prepare();

  // Such as "every 10 minutes, on a stop and at the end".
  std::string Describe() const;

  // Whether a timed save is due, by this rank's clock.
  bool IsTimeToSave() const;

  // Both save the job's current state, unless that step is already saved or checkpoints are off.
  // StartSave continues in the background if the settings and the free memory allow it.
  absl::Status StartSave(SaveKind kind);
  absl::Status Save();

  // Saves the job's state, and keeps it, if this validation loss is among the best.
  absl::Status KeepIfBest(double loss);
  // Waits for the background save, if there is one, and returns its status. Each status is returned
  // only once.
  absl::Status Wait();
  bool has_outcome() const { return checkpoints_.has_outcome(); }

  // Reports that the weights after `step` have produced `loss` and finite gradients. Only then are
  // older checkpoints deleted. A model can diverge and still produce finite numbers, so if the loss
  // explodes, the last checkpoint from before the explosion is kept until the loss recovers.
  void Confirm(int64_t step, double loss);
  bool has_unconfirmed() const { return settings_.enabled && notes_.step > good_step_; }
  bool IsExplosion(double loss) const;

  // Call it if the weights after `step` are broken. Renames the checkpoints from that step on, or
  // from the loss explosion that led to it, so that a restart skips them. It affects only the
  // resumed checkpoint and those saved since.
  absl::Status SetAsideFrom(int64_t step);

  // For a resumed run that diverges at once, returns an error that explains how to go back one more
  // checkpoint. The cause may also be a new setting or the hardware, so the user decides. Returns
  // OK if the run has not resumed.
  absl::Status DoubtResumed() const;

 private:
  absl::Status Save(SaveKind kind, bool background);
  absl::Status Conclude(const absl::Status& saved);
  absl::StatusOr<std::string> NextName() const;
  void MarkLastBefore(int64_t step);
  bool CopyFits();

  RunContext context_;
  const Job& job_;
  const CheckpointSettings& settings_;
  const DataHashes& hashes_;
  Checkpoints checkpoints_;
  std::filesystem::path folder_;  // The checkpoint directory.
  std::filesystem::path resumed_;
  RunNotes notes_;  // Of the latest save.

  std::string saving_;                    // The name of the checkpoint being written.
  std::map<int64_t, std::string> names_;  // By step: the one resumed, and those started since.
  int64_t good_step_ = -1;
  std::optional<double> usual_loss_;  // A running mean of the loss, frozen during an explosion.
  std::optional<int64_t> exploded_step_;
  // On the first rank, the marker file that keeps the checkpoint from before the explosion.
  std::filesystem::path mark_;
  std::optional<bool> copy_fits_;
  absl::Time last_save_ = absl::Now();
  double stall_seconds_ = 0;

  // While changed data files are being verified, the newest checkpoint from before the change is
  // kept.
  std::filesystem::path before_change_;
  std::optional<Descriptor> borrowed_;
};

}  // namespace tessera
