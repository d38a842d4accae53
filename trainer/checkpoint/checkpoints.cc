#include "trainer/checkpoint/checkpoints.h"

#include <ATen/ATen.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <future>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/catching.h"
#include "base/large_file.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "parallel/transfer.h"
#include "trainer/checkpoint/directory.h"
#include "trainer/checkpoint/dry_run.h"
#include "trainer/checkpoint/manifest.h"
#include "trainer/checkpoint/tensor_files.h"
#include "trainer/checkpoint/write_plan.h"

namespace tessera {
namespace {

absl::StatusOr<FileSummary> WriteNew(const std::filesystem::path& path, std::string_view content) {
  OutputFile file(path);
  file.Append(content);
  return file.Finish();
}

// Checks that the tensor files are visible, then writes the notes and the manifest. Runs on the
// first rank, once the tensors are written.
absl::Status Complete(Manifest& manifest, const CheckpointNotes& notes) {
  const std::filesystem::path& folder = manifest.stored.folder;
  for (const auto& [name, written] : manifest.files) {
    const absl::StatusOr<InputFile> file = InputFile::Open(folder / name);
    if (file.ok() && file->size() == written.bytes) continue;
    return absl::UnavailableError(
        absl::StrCat("The first rank does not see ", Printable((folder / name).string()),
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

// Returns a slight overestimate of the pieces' size on disk, including their entries in the
// safetensors header and in the manifest.
int64_t CountBytes(const ShardList& pieces) {
  constexpr int64_t kEntryBytes = 400;
  int64_t bytes = 0;
  for (const ShardMetadata& piece : pieces) {
    bytes += SafetensorsEntry{"", piece.dtype, {piece.region.size()}}.bytes() + kEntryBytes;
  }
  return bytes;
}

int64_t CountBytes(const CheckpointNotes& notes) {
  int64_t bytes = 0;
  for (const auto& [name, content] : notes.files) bytes += std::ssize(content);
  return bytes;
}

}  // namespace

struct Checkpoints::Writer {
  // Waits for any background pruning, and returns the checkpoint directory. Returns null on all
  // ranks but the first.
  CheckpointDirectory* IdleDirectory() {
    if (pruning.valid()) pruning.get();
    return directory ? &*directory : nullptr;
  }

  // Runs `action` on the first rank's checkpoint directory, and returns its status on every rank.
  template <typename Action>
  absl::Status InDirectory(const Action& action) {
    CheckpointDirectory* const own = IdleDirectory();
    return Agree(group, own ? action(*own) : absl::OkStatus());
  }

  // The size of the whole checkpoint. Valid on the first rank only.
  int64_t TotalBytes(const CheckpointNotes& notes) const {
    int64_t bytes = CountBytes(notes);
    for (const ShardList& pieces : plan.by_rank) bytes += CountBytes(pieces);
    return bytes;
  }

  absl::Status TryToWrite(const std::vector<at::Tensor>& values, const CheckpointNotes& notes,
                          const CheckpointEntry& entry) {
    TESSERA_RETURN_IF_ERROR(InDirectory([&](CheckpointDirectory& own) {
      if (LacksDiskSpace(folder, TotalBytes(notes))) own.DropSpare(good_step);
      return own.Begin(entry.name);
    }));
    Manifest manifest{.name = entry.name,
                      .step = notes.step,
                      .counters = notes.counters,
                      .stored = {CheckpointDirectory::Partial(folder / entry.name)},
                      .is_timed = entry.is_timed};
    const absl::Status written =
        (options.one_file ? WriteOneFile : WriteFileForEachRank)(group, plan, values, manifest);
    return InDirectory([&](CheckpointDirectory& own) {
      absl::Status status = written;
      if (status.ok()) status = Complete(manifest, notes);
      if (status.ok()) status = own.Commit(entry);
      if (!status.ok()) own.Abandon(entry.name);
      return status;
    });
  }

  absl::Status Write(const std::vector<at::Tensor>& values, const CheckpointNotes& notes,
                     const std::string& name, SaveKind kind) {
    for (const DamagedCheckpoint& old : std::exchange(damaged, {})) {
      TESSERA_RETURN_IF_ERROR(InDirectory(
          [&](CheckpointDirectory& own) { return own.SetAsideDamaged(old.folder.filename()); }));
    }
    const CheckpointEntry entry{name.empty() ? absl::StrCat("step-", notes.step) : name, notes.step,
                                kind == SaveKind::kTimed};
    absl::Status status = TryToWrite(values, notes, entry);
    // A quota does not show in the disk's free space.
    const auto make_room = [&](CheckpointDirectory& own) {
      return own.DropSpare(good_step) ? absl::OkStatus() : status;
    };
    while (absl::IsResourceExhausted(status) && InDirectory(make_room).ok()) {
      status = TryToWrite(values, notes, entry);
    }
    TESSERA_RETURN_IF_ERROR(status);
    if (directory) directory->Reserve(TotalBytes(notes));
    if (options.needs_confirmation) {
      unconfirmed.insert(notes.step);
      return status;
    }
    good_step = notes.step;
    return InDirectory([&](CheckpointDirectory& own) {
      own.Prune(notes.step, options.keep_last, options.keep_every_steps);
      return absl::OkStatus();
    });
  }

  Group group;  // A dedicated group: training keeps using the others during a background save.
  std::filesystem::path folder;
  CheckpointOptions options;
  std::optional<CheckpointDirectory> directory;  // On the first rank.
  std::vector<DamagedCheckpoint> damaged;

  std::optional<ShardList> planned_for;
  WritePlan plan;
  std::vector<at::Tensor> copies;  // Host copies of the pieces in `plan.own`.

  std::atomic<int64_t> good_step = -1;
  std::set<int64_t> unconfirmed;  // Steps of saves whose pruning awaits Confirm.
  std::future<void> pruning;      // Declared last, because its destructor waits.
};

struct Checkpoints::Background {
  int64_t step;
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
  const auto writer =
      std::make_shared<Writer>(world.GroupOf(absl::StrCat("checkpoint-", absl::Hex(tag)),
                                             everyone.world_ranks(), Channel::kHost),
                               folder, options);
  if (options.one_file) ConnectToFirstRank(writer->group);
  absl::Status taken;
  if (everyone.rank() == 0) {
    absl::StatusOr<CheckpointDirectory> directory = CheckpointDirectory::Take(folder, options.lock);
    taken = directory.status();
    if (directory.ok()) writer->directory = *std::move(directory);
  }
  TESSERA_RETURN_IF_ERROR(Agree(everyone, taken));
  return Checkpoints(everyone, writer);
}

Checkpoints::Checkpoints(Group everyone, std::shared_ptr<Writer> writer)
    : everyone_(std::move(everyone)), writer_(std::move(writer)) {}

Checkpoints::Checkpoints(Checkpoints&&) noexcept = default;

Checkpoints::~Checkpoints() {
  if (!background_) return;
  const int64_t step = background_->step;
  absl::Status status = absl::AbortedError("An exception ended the run first.");
  // The exception may have been caused by a stuck peer, on which the save would block too.
  if (std::uncaught_exceptions() > 0 &&
      background_->outcome.wait_for(std::chrono::seconds(3)) != std::future_status::ready) {
    background_->thread.detach();
  } else {
    status = Catching([this] { return Wait(); });
  }
  if (status.ok() || everyone_.rank() > 0) return;
  absl::FPrintF(stderr, "The checkpoint of step %d was not saved in %s. %s\n", step,
                Printable(writer_->folder.string()), status.message());
}

absl::StatusOr<std::optional<Checkpoint>> Checkpoints::Newest() {
  TESSERA_RETURN_IF_ERROR(Wait());
  writer_->IdleDirectory();
  TESSERA_ASSIGN_OR_RETURN(
      std::optional<Checkpoint> newest,
      Checkpoint::Find(everyone_, writer_->folder, writer_->options.first_rank_reads));
  if (newest) {
    writer_->damaged = newest->passed_over();
    newest->borrowed_ = Descriptor();  // Or our own saves could never prune it.
  }
  return newest;
}

absl::Status Checkpoints::Prepare(const Shards& state, const CheckpointNotes& notes) {
  TESSERA_RETURN_IF_ERROR(Wait());
  ShardList held = MetadataOf(state);
  const at::Tensor changed = at::tensor(writer_->planned_for == held ? 0 : 1);
  writer_->group.AllReduce(changed, ReduceOp::kMax);
  if (changed.item<int>() == 0) return absl::OkStatus();
  const CheckpointOptions& options = writer_->options;
  writer_->planned_for.reset();
  TESSERA_ASSIGN_OR_RETURN(writer_->plan, WritePlan::Create(writer_->group, held, options.rules));
  DryRun dry_run{
      .folder = writer_->folder, .is_shared = !options.one_file, .is_locked = options.lock};
  if (everyone_.rank() == 0) {
    dry_run.own_bytes =
        options.one_file ? writer_->TotalBytes(notes) : copied_bytes() + CountBytes(notes);
  } else if (!options.one_file) {
    dry_run.own_bytes = copied_bytes();
  }
  TESSERA_RETURN_IF_ERROR(dry_run.Run(writer_->group, writer_->IdleDirectory()));
  if (writer_->directory) writer_->directory->Reserve(writer_->TotalBytes(notes));
  writer_->planned_for = std::move(held);
  writer_->copies.clear();
  return absl::OkStatus();
}

absl::Status Checkpoints::Save(const Shards& state, const CheckpointNotes& notes,
                               const std::string& name, SaveKind kind) {
  TESSERA_RETURN_IF_ERROR(Prepare(state, notes));
  return writer_->Write(writer_->plan.Select(state), notes, name, kind);
}

absl::Status Checkpoints::StartSave(const Shards& state, CheckpointNotes notes, std::string name,
                                    SaveKind kind) {
  TESSERA_RETURN_IF_ERROR(Prepare(state, notes));
  std::vector<at::Tensor>& copies = writer_->copies;
  for (size_t i = 0; const at::Tensor& values : writer_->plan.Select(state)) {
    if (i == copies.size()) {
      copies.push_back(at::empty(
          values.sizes(), HostOptionsFor(values.device()).dtype(writer_->plan.own[i].dtype)));
    }
    copies[i++].copy_(values);
  }
  const int64_t step = notes.step;
  std::packaged_task<absl::Status()> task(
      [writer = writer_, notes = std::move(notes), name = std::move(name), kind] {
        return writer->Write(writer->copies, notes, name, kind);
      });
  std::future<absl::Status> outcome = task.get_future();
  background_ =
      std::make_unique<Background>(step, std::move(outcome), std::thread(std::move(task)));
  return absl::OkStatus();
}

absl::Status Checkpoints::Wait() {
  const std::unique_ptr<Background> background = std::move(background_);
  if (!background) return absl::OkStatus();
  background->thread.join();
  StartPruning();
  return background->outcome.get();
}

bool Checkpoints::has_outcome() const {
  return background_ &&
         background_->outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

int64_t Checkpoints::copied_bytes() const { return CountBytes(writer_->plan.own); }

void Checkpoints::Confirm(int64_t step) {
  writer_->good_step = step;
  if (!background_) StartPruning();
}

void Checkpoints::StartPruning() {
  const int64_t step = writer_->good_step;
  if (std::erase_if(writer_->unconfirmed, [&](int64_t saved) { return saved <= step; }) == 0)
    return;
  if (writer_->IdleDirectory() == nullptr) return;
  writer_->pruning =
      std::async(std::launch::async, &CheckpointDirectory::Prune, writer_->IdleDirectory(), step,
                 writer_->options.keep_last, writer_->options.keep_every_steps);
}

absl::Status Checkpoints::SetAsideDiverged(const std::string& name) {
  TESSERA_RETURN_IF_ERROR(Wait());
  return writer_->InDirectory([&](CheckpointDirectory& own) { return own.SetAsideDiverged(name); });
}

}  // namespace tessera
