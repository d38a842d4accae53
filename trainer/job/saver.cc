#include "trainer/job/saver.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iterator>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/format.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/directory.h"
#include "trainer/job/best_checkpoints.h"
#include "trainer/job/preflight.h"
#include "trainer/report/log.h"

namespace tessera {

Saver::Saver(const RunContext& context, const Job& job, const DataHashes& hashes,
             Checkpoints checkpoints, std::filesystem::path folder, RunNotes notes,
             const std::optional<Checkpoint>& resumed)
    : context_(context),
      job_(job),
      settings_(job.settings().checkpoint),
      hashes_(hashes),
      checkpoints_(std::move(checkpoints)),
      folder_(std::move(folder)),
      resumed_(resumed ? resumed->folder() : ""),
      notes_(std::move(notes)),
      before_change_(resumed_) {
  if (resumed) names_[notes_.step] = resumed_.filename();
}

absl::Status Saver::Prepare() {
  if (!settings_.enabled) return absl::OkStatus();
  absl::Status prepared = checkpoints_.Prepare(job_.SavedState(), notes_.ToNotes());
  if (prepared.ok()) return prepared;
  if (absl::IsFailedPrecondition(prepared)) {
    return BadInput(
        prepared.message(),
        " Set parallelism.fsdp.state_dict_type to \"full\", and load_monolith_rank0_only.");
  }
  const bool is_of_rules = absl::IsInvalidArgument(prepared) && !settings_.options.rules.empty();
  return is_of_rules ? context_.config.Locate(BadInput("fsdp.save_planner: ", prepared.message()))
                     : BadInput(prepared.message());
}

std::string Saver::Describe() const {
  if (!settings_.enabled) return "never, as checkpoint.enabled is false";
  std::vector<std::string> times;
  if (const double seconds = settings_.IntervalAfter(0); seconds > 0) {
    times.push_back(std::fmod(seconds, 60) == 0 && seconds > 60
                        ? absl::StrFormat("every %.0f minutes", seconds / 60)
                        : absl::StrFormat("every %g s", seconds));
  }
  for (const int64_t steps : {settings_.every_steps, settings_.options.keep_every_steps}) {
    if (steps > 0)
      times.push_back(steps == 1 ? "every step" : "every " + FormatCount(steps) + " steps");
  }
  if (settings_.keep_best > 0) times.emplace_back("at the best validations");
  times.emplace_back("on a stop and at the end");
  return absl::StrJoin(times, ", ");
}

bool Saver::IsTimeToSave() const {
  const double interval = settings_.IntervalAfter(stall_seconds_);
  return interval > 0 && saving_.empty() && absl::Now() - last_save_ >= absl::Seconds(interval);
}

absl::Status Saver::StartSave(SaveKind kind) {
  return Save(kind, settings_.background && CopyFits());
}

absl::Status Saver::Save() { return Save(SaveKind::kRequested, /*background=*/false); }

absl::Status Saver::KeepIfBest(double loss) {
  if (settings_.keep_best == 0) return absl::OkStatus();
  const Group everyone = context_.world.Everyone();
  const auto judge = [&]() -> std::string {
    const std::vector<BestCheckpoint> best = ListBest(folder_);
    return std::ssize(best) < settings_.keep_best || loss < best[settings_.keep_best - 1].loss
               ? "best"
               : "";
  };
  if (FromFirstRank(everyone, judge).value().empty()) return absl::OkStatus();
  // As a timed checkpoint, it is pruned once better ones have replaced it. It must be complete
  // before it replaces another.
  const int64_t step = job_.steps_done();
  TESSERA_RETURN_IF_ERROR(Save(settings_.IsDue(step) ? SaveKind::kRequested : SaveKind::kTimed,
                               /*background=*/false));
  return Agree(everyone, everyone.rank() == 0
                             ? MarkBest({loss, folder_ / names_.at(step)}, settings_.keep_best)
                             : absl::OkStatus());
}

absl::Status Saver::Save(SaveKind kind, bool background) {
  const absl::Time start = absl::Now();
  TESSERA_RETURN_IF_ERROR(Wait());
  if (!settings_.enabled || job_.steps_done() == notes_.step) return absl::OkStatus();
  notes_.step = job_.steps_done();
  notes_.position = job_.position();
  notes_.tokens = job_.TokensAt(job_.position());
  notes_.skipped_in_a_row = job_.skipped_in_a_row();
  notes_.data_hashes = hashes_.ToText();
  TESSERA_ASSIGN_OR_RETURN(saving_, NextName());
  names_[notes_.step] = saving_;
  if (hashes_.is_verifying()) {
    borrowed_ = LockAgainstPruning(before_change_);
  } else {
    before_change_ = folder_ / saving_;
    borrowed_.reset();
  }
  const absl::Status saved =
      background ? checkpoints_.StartSave(job_.SavedState(), notes_.ToNotes(), saving_, kind)
                 : checkpoints_.Save(job_.SavedState(), notes_.ToNotes(), saving_, kind);
  last_save_ = absl::Now();
  stall_seconds_ = absl::ToDoubleSeconds(last_save_ - start);
  Log(absl::StrFormat("Saving step %d held up training for %.4f s.", notes_.step, stall_seconds_));
  return background && saved.ok() ? saved : Conclude(saved);
}

absl::Status Saver::Wait() {
  return saving_.empty() ? absl::OkStatus() : Conclude(checkpoints_.Wait());
}

absl::Status Saver::Conclude(const absl::Status& saved) {
  const std::string name = std::exchange(saving_, "");
  if (!saved.ok()) {
    names_.erase(notes_.step);
    return absl::UnavailableError(absl::StrCat(
        "Stopped, as saving step ", notes_.step, " failed. ", saved.message(),
        "\nThe newest complete checkpoint, if there is one, is still there to resume from."));
  }
  context_.console.Say("Saved " + (folder_ / name).string());
  return saved;
}

absl::StatusOr<std::string> Saver::NextName() const {
  return FromFirstRank(context_.world.Everyone(), [this] {
    const std::string usual =
        settings_.NameFor(static_cast<int64_t>(job_.EpochsAt(job_.position())), notes_.step);
    std::string name = usual;
    for (int number = 2; IsInTheWay(folder_ / name); ++number)
      name = absl::StrCat(usual, "+", number);
    return name;
  });
}

bool Saver::IsExplosion(double loss) const {
  return usual_loss_ && loss > 10 * std::max(1.0, std::abs(*usual_loss_));
}

void Saver::Confirm(int64_t step, double loss) {
  const double usual = usual_loss_.value_or(loss);
  if (!exploded_step_ && IsExplosion(loss)) {
    exploded_step_ = step;
    MarkLastBefore(step);
  } else if (exploded_step_ && loss <= usual) {
    exploded_step_.reset();
    std::error_code error;
    std::filesystem::remove(std::exchange(mark_, {}), error);
  }
  if (!exploded_step_) usual_loss_ = usual + (loss - usual) / 10;
  good_step_ = step;
  checkpoints_.Confirm(step);
}

void Saver::MarkLastBefore(int64_t step) {
  const auto later = names_.lower_bound(step);
  if (later == names_.begin() || context_.world.rank() > 0) return;
  const std::string checkpoint = folder_ / std::prev(later)->second;
  mark_ = checkpoint + ".before-explosion";
  std::ofstream(mark_, std::ios::app).close();
  context_.console.Say(absl::StrCat("The loss has exploded after step ", step,
                                    ". Until it recovers, ", checkpoint, " is kept."));
}

absl::Status Saver::SetAsideFrom(int64_t step) {
  for (const auto& [saved, name] : names_) {
    if (saved < exploded_step_.value_or(step)) continue;
    TESSERA_RETURN_IF_ERROR(checkpoints_.SetAsideDiverged(name));
    const std::string aside = (folder_ / name).string() + kDivergedSuffix;
    if (Exists(aside)) context_.console.Say("Set aside as " + aside);
  }
  return absl::OkStatus();
}

absl::Status Saver::DoubtResumed() const {
  if (resumed_.empty()) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("If the weights in ", Printable(resumed_.string()), " are at fault, add ",
                   kDivergedSuffix, " to its name, and a restart takes the checkpoint before."));
}

// Whether every host has memory for a background save's copy of the state. The OOM killer would
// otherwise end the run. It is checked once, as the copy's memory is kept between saves.
bool Saver::CopyFits() {
  if (!copy_fits_) {
    const int64_t local_ranks = CeilDiv(context_.world.size(), context_.world.num_hosts());
    const int64_t bytes = checkpoints_.copied_bytes() * local_ranks;
    // A GPU's copy is pinned, and libtorch rounds each pinned tensor up to a power of two.
    const int64_t needed = context_.world.device().is_cuda() ? 2 * bytes : bytes + bytes / 4;
    copy_fits_ = Agree(context_.world.Everyone(),
                       HasFreeMemory(needed) ? absl::OkStatus() : absl::ResourceExhaustedError(""))
                     .ok();
    if (!*copy_fits_)
      context_.console.Say("Training waits for each save, as a host has no memory for a copy.");
  }
  return *copy_fits_;
}

}  // namespace tessera
