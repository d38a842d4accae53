#include "trainer/cli/invocation.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/process.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/cli/job_facts.h"
#include "trainer/job/best_checkpoints.h"
#include "trainer/job/stored_model.h"
#include "trainer/report/log.h"
#include "trainer/report/out_folder.h"

namespace tessera {

absl::StatusOr<Checkpoint> Invocation::FindCheckpoint() const {
  const std::string& out = line.out.value();
  const auto choose = [&]() -> absl::StatusOr<std::string> {
    if (!line.best) return out;
    const std::vector<BestCheckpoint> best = ListBest(CheckpointsIn(out));
    if (!best.empty()) return best[0].folder;
    return BadInput("--best finds no checkpoint in ", out,
                    ". The run needs validation data, and checkpoint.keep_best.");
  };
  TESSERA_ASSIGN_OR_RETURN(const std::string path, FromFirstRank(world.Everyone(), choose));
  TESSERA_ASSIGN_OR_RETURN(
      std::optional<Checkpoint> found,
      FindCheckpointAt(world.Everyone(), path,
                       config.config().parallelism().fsdp().load_monolith_rank0_only(), line.step));
  if (!found) {
    return BadInput("There is no checkpoint in ", out,
                    ". --out must name the folder of a run, or of one of its checkpoints.",
                    line.command == CommandLine::Command::kExport
                        ? ""
                        : " Without --out, " + CommandLine::NameOf(line.command) +
                              " takes the weights that the config gives.");
  }
  ReportPassedOver(*found);
  return *std::move(found);
}

absl::StatusOr<Invocation::Loaded> Invocation::Load(Job::Purpose purpose) const {
  Loaded loaded;
  if (line.out) {
    TESSERA_ASSIGN_OR_RETURN(loaded.checkpoint, FindCheckpoint());
  }
  TESSERA_ASSIGN_OR_RETURN(
      loaded.prepared, loaded.checkpoint
                           ? Prepared::OwnRun(*loaded.checkpoint, config, registry, world, purpose)
                           : Prepared::NewRun(config, registry, world, purpose));
  return loaded;
}

void Invocation::ReportPassedOver(const Checkpoint& checkpoint) const {
  for (const auto& [folder, damage] : checkpoint.passed_over()) {
    console.Say(absl::StrCat("Passed over ", folder.string(), ", which is damaged: ", damage));
  }
}

absl::Status Invocation::LogInto(const std::string& folder, const std::string& command) const {
  TESSERA_RETURN_IF_ERROR(Agree(world.Everyone(), CreateFolder(folder)));
  if (Manifest::IsIn(folder)) return absl::OkStatus();  // Nothing is put into a checkpoint.
  StartLog(std::filesystem::path(folder) /
               absl::StrCat(command, command.empty() ? "" : "-", "rank-", world.rank(), ".log"),
           world.rank());
  return absl::OkStatus();
}

void Invocation::Introduce(const Job& job, const Facts& more) const {
  Facts facts = FactsOf(job, world);
  facts.insert(facts.end(), more.begin(), more.end());
  console.SayLines(FormatFacts(facts));
  if (!config.config().parallelism().fsdp().verbose()) return;
  const Group& pipeline = job.engine().groups().pipeline;
  const std::string own =
      "Bucket:     " + absl::StrJoin(job.engine().DescribeBuckets(), "\nBucket:     ");
  for (int rank = 0; rank < pipeline.size(); ++rank) {
    if (pipeline.size() > 1) console.Say(absl::StrCat("On rank ", rank, " of the pipeline:"));
    console.SayLines(BroadcastText(pipeline, own, rank));
  }
}

absl::StatusOr<Job> CreateJob(const MergedConfig& config, const Registry& registry, World& world,
                              const InitialState& initial, Job::Purpose purpose) {
  absl::StatusOr<Job> job = Job::Create(config.config(), registry, world, purpose, initial);
  if (!job.ok()) return config.Locate(job.status());
  TESSERA_RETURN_IF_ERROR(CheckSameOnAll(world.Everyone(), job->DataIdentities()));
  return job;
}

}  // namespace tessera
