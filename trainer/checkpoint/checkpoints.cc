#include "trainer/checkpoint/checkpoints.h"

#include <ATen/ATen.h>

#include <chrono>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/base/large_file.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/shelf.h"
#include "trainer/checkpoint/tensor_files.h"
#include "trainer/checkpoint/write_plan.h"

namespace tessera {
namespace {

absl::StatusOr<FileSummary> WriteNew(const std::filesystem::path& path, std::string_view content) {
  OutputFile file(path);
  file.Append(content);
  return file.Finish();
}

// On the first rank, once the tensors are written.
absl::Status Complete(Manifest& manifest, const CheckpointNotes& notes) {
  const std::filesystem::path& folder = manifest.stored.folder;
  for (const auto& [name, written] : manifest.files) {
    const absl::StatusOr<InputFile> file = InputFile::Open(folder / name);
    if (file.ok() && file->size() == written.bytes) continue;
    return absl::UnavailableError(
        absl::StrCat("The first rank does not see ", (folder / name).string(),
                     " as it was written. Ranks that share no file system must save to one file."));
  }
  for (const auto& [note, content] : notes.files) {
    const std::string name = absl::StrCat(kNotesPrefix, note);
    if (!IsPlainFileName(name)) {
      return BadInput("A checkpoint's note cannot be named \"", note, "\".");
    }
    TESSERA_ASSIGN_OR_RETURN(manifest.files[name], WriteNew(folder / name, content));
  }
  return WriteNew(folder / kManifestFile, manifest.ToText()).status();
}

}  // namespace

struct Checkpoints::Writer {
  // Runs `action` on the first rank's shelf.
  template <typename Action>
  absl::Status OnShelf(const Action& action) {
    return Agree(group, shelf ? action(*shelf) : absl::OkStatus());
  }

  absl::Status Write(const std::vector<at::Tensor>& values, const CheckpointNotes& notes,
                     std::string name) {
    if (name.empty()) name = absl::StrCat("step-", notes.step);
    for (const DamagedCheckpoint& old : std::exchange(damaged, {})) {
      TESSERA_RETURN_IF_ERROR(
          OnShelf([&](Shelf& own) { return own.SetAside(old.folder.filename()); }));
    }
    TESSERA_RETURN_IF_ERROR(OnShelf([&](Shelf& own) { return own.Begin(name); }));
    Manifest manifest{.name = name,
                      .step = notes.step,
                      .counters = notes.counters,
                      .stored = {Shelf::Partial(folder / name)}};
    const absl::Status written =
        (options.one_file ? WriteOneFile : WriteFileForEachRank)(group, plan, values, manifest);
    return OnShelf([&](Shelf& own) {
      absl::Status status = written;
      if (status.ok()) status = Complete(manifest, notes);
      if (status.ok()) status = own.Commit(name, notes.step);
      if (!status.ok()) own.Abandon(name);
      if (!status.ok() || options.keep_last == 0) return status;
      return own.Prune(notes.step, options.keep_last, options.keep_every_steps);
    });
  }

  Group group;  // Its own, as the caller goes on using the others.
  std::filesystem::path folder;
  CheckpointOptions options;
  std::optional<Shelf> shelf;  // On the first rank.
  std::vector<DamagedCheckpoint> damaged;

  std::optional<Holdings> planned_for;
  WritePlan plan;
  std::vector<at::Tensor> copies;  // Of the plan's own pieces.
};

struct Checkpoints::Background {
  std::future<absl::Status> outcome;
  std::thread thread;
};

absl::StatusOr<Checkpoints> Checkpoints::Open(World& world, const std::filesystem::path& folder,
                                              const CheckpointOptions& options) {
  if (options.keep_last < 0 || options.keep_every_steps < 0) {
    return BadInput("keep_last and keep_every_steps must be 0 or more.");
  }
  const Group everyone = world.Everyone();
  const auto tag = static_cast<uint32_t>(absl::ComputeCrc32c(BroadcastText(everyone, folder, 0)));
  const auto writer = std::make_shared<Writer>(
      Writer{world.GroupOf(absl::StrCat("checkpoint-", absl::Hex(tag)), everyone.world_ranks()),
             folder, options});
  absl::Status taken;
  if (everyone.rank() == 0) {
    absl::StatusOr<Shelf> shelf = Shelf::Take(folder);
    taken = shelf.status();
    if (shelf.ok()) writer->shelf = *std::move(shelf);
  }
  TESSERA_RETURN_IF_ERROR(Agree(everyone, taken));
  return Checkpoints(everyone, writer);
}

Checkpoints::Checkpoints(Group everyone, std::shared_ptr<Writer> writer)
    : everyone_(std::move(everyone)), writer_(std::move(writer)) {}

Checkpoints::Checkpoints(Checkpoints&&) noexcept = default;

Checkpoints::~Checkpoints() {
  if (background_) background_->thread.detach();
}

absl::StatusOr<std::optional<Checkpoint>> Checkpoints::Newest() {
  TESSERA_RETURN_IF_ERROR(Wait());
  TESSERA_ASSIGN_OR_RETURN(
      std::optional<Checkpoint> newest,
      Checkpoint::Find(everyone_, writer_->folder, writer_->options.first_rank_reads));
  if (newest) {
    writer_->damaged = newest->passed_over();
    newest->borrowed_ = Descriptor();  // Or our own saves could never prune it.
  }
  return newest;
}

absl::Status Checkpoints::Prepare(const Shards& state) {
  TESSERA_RETURN_IF_ERROR(Wait());
  Holdings held = HoldingsOf(state);
  const at::Tensor changed = at::tensor(writer_->planned_for == held ? 0 : 1);
  writer_->group.AllReduce(changed, ReduceOp::kMax);
  if (changed.item<int>() == 0) return absl::OkStatus();
  if (!writer_->options.one_file) {
    const absl::Status unseen = absl::FailedPreconditionError(
        absl::StrCat("Not all ranks see ", writer_->folder.string(),
                     ". Ranks that share no file system must save to one file."));
    TESSERA_RETURN_IF_ERROR(
        Agree(everyone_, Shelf::IsVisible(writer_->folder) ? absl::OkStatus() : unseen));
  }
  TESSERA_ASSIGN_OR_RETURN(writer_->plan,
                           WritePlan::Create(writer_->group, held, writer_->options.rules));
  writer_->planned_for = std::move(held);
  writer_->copies.clear();
  return absl::OkStatus();
}

absl::Status Checkpoints::Save(const Shards& state, const CheckpointNotes& notes,
                               std::string name) {
  TESSERA_RETURN_IF_ERROR(Prepare(state));
  return writer_->Write(writer_->plan.Select(state), notes, std::move(name));
}

absl::Status Checkpoints::StartSave(const Shards& state, CheckpointNotes notes, std::string name) {
  TESSERA_RETURN_IF_ERROR(Prepare(state));
  std::vector<at::Tensor>& copies = writer_->copies;
  for (size_t i = 0; const at::Tensor& values : writer_->plan.Select(state)) {
    if (i == copies.size()) {
      copies.push_back(at::empty(
          values.sizes(), at::dtype(writer_->plan.own[i].dtype).pinned_memory(values.is_cuda())));
    }
    copies[i++].copy_(values);
  }
  std::packaged_task<absl::Status()> task(
      [writer = writer_, notes = std::move(notes), name = std::move(name)] {
        return writer->Write(writer->copies, notes, name);
      });
  std::future<absl::Status> outcome = task.get_future();
  background_ = std::make_unique<Background>(std::move(outcome), std::thread(std::move(task)));
  return absl::OkStatus();
}

absl::Status Checkpoints::Wait() {
  const std::unique_ptr<Background> background = std::move(background_);
  if (!background) return absl::OkStatus();
  background->thread.join();
  return background->outcome.get();
}

bool Checkpoints::has_outcome() const {
  return background_ &&
         background_->outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace tessera
