// When a training run saves, and what becomes of each checkpoint.
//
// Its methods are collectives, but for Confirm and the const ones.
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
  // `notes` are those of the job as it starts, and `resumed` is the checkpoint that it starts from.
  Saver(const RunContext& context, const Job& job, const DataHashes& hashes,
        Checkpoints checkpoints, std::filesystem::path folder, RunNotes notes,
        const std::optional<Checkpoint>& resumed);

  // Finds what would make the first save fail.
  absl::Status Prepare();

  // Such as "every 10 minutes, on a stop and at the end".
  std::string Describe() const;

  // As this rank's clock has it.
  bool IsTimeToSave() const;

  // Both save the job as it is, unless that step is saved or checkpoints are off. StartSave goes on
  // in the background if the settings and the memory allow it.
  absl::Status StartSave(SaveKind kind);
  absl::Status Save();

  // The outcome of a save in the background, once.
  absl::Status Wait();
  bool has_outcome() const { return checkpoints_.has_outcome(); }

  // Tells that the weights after `step` have given this loss, and finite gradients. Only then are
  // older checkpoints deleted. If the loss explodes, the last checkpoint from before is marked to
  // be kept, until the loss is back where it was: a model can die and still give finite numbers.
  void Confirm(int64_t step, double loss);
  bool has_unconfirmed() const { return settings_.enabled && notes_.step > good_step_; }
  bool IsExplosion(double loss) const;

  // For weights that are broken after `step`: keeps a restart from taking this start's checkpoints
  // from then on, or from an explosion that led to it.
  absl::Status SetAsideFrom(int64_t step);

  // For a run that diverges at once: an error that tells how to go back further, if it has resumed.
  // The fault may as well lie in a new setting or in the hardware, so that is the user's choice.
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
  std::filesystem::path folder_;  // Of the checkpoints.
  std::filesystem::path resumed_;
  RunNotes notes_;  // Of the latest save.

  std::string saving_;                    // The name of the checkpoint that is under way.
  std::map<int64_t, std::string> names_;  // By step: the one resumed, and those started since.
  int64_t good_step_ = -1;
  std::optional<double> usual_loss_;  // A running mean, which stands still after an explosion.
  std::optional<int64_t> exploded_step_;
  std::filesystem::path mark_;  // For that explosion, on the first rank.
  std::optional<bool> copy_fits_;
  absl::Time last_save_ = absl::Now();
  double stall_seconds_ = 0;

  // While changed files are being verified, the newest checkpoint from before is kept.
  std::filesystem::path before_change_;
  std::optional<Descriptor> borrowed_;
};

}  // namespace tessera
