#include "trainer/checkpoint/dry_run.h"

#include <ATen/ATen.h>
#include <sys/statvfs.h>

#include <limits>
#include <random>
#include <string>
#include <system_error>

#include "base/files.h"
#include "base/format.h"
#include "base/large_file.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/folder_lock.h"
#include "trainer/checkpoint/manifest.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

absl::Status NoRoom(const fs::path& folder, int64_t bytes) {
  std::error_code error;
  return absl::ResourceExhaustedError(
      absl::StrCat("There is no room for a checkpoint: it takes ", FormatBytes(bytes),
                   ", and the disk of ", Printable(folder.string()), " has ",
                   FormatBytes(static_cast<int64_t>(fs::space(folder, error).available)),
                   " free. Make room, or use another folder."));
}

absl::Status CheckInodes(const fs::path& folder, int ranks) {
  const uint64_t needed = 2 * ranks + 20;  // Includes a run's logs and record.
  struct statvfs disk{};
  if (statvfs(folder.c_str(), &disk) != 0 || disk.f_files == 0 || disk.f_favail >= needed) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("There is no room for a checkpoint: the disk of ", Printable(folder.string()),
                   " has only ", disk.f_favail, " free inodes."));
}

// Creates a trial file, because only writing reveals a quota or a limit on file size.
absl::Status TryFile(const fs::path& path, int64_t bytes, bool allocate) {
  OutputFile file(path);
  file.Reserve(bytes, allocate);
  absl::Status status = file.Finish().status();
  if (status.ok()) return status;
  return absl::UnavailableError(absl::StrCat("A checkpoint needs a file of ", FormatBytes(bytes),
                                             ", and a trial failed. ", status.message(),
                                             " Check the free space, your quota and ulimit -f."));
}

absl::Status TryFiles(const DryRun& save, const Group& group, const fs::path& partial,
                      bool has_spare) {
  if (save.is_shared) {
    const absl::Status unseen = absl::FailedPreconditionError(
        absl::StrCat("Not all ranks see ", Printable(save.folder.string()),
                     ". Ranks that share no file system must save to one file."));
    TESSERA_RETURN_IF_ERROR(Agree(group, Exists(partial) ? absl::OkStatus() : unseen));
    TESSERA_RETURN_IF_ERROR(
        Agree(group, save.is_locked ? CheckLockHolds(save.folder) : absl::OkStatus()));
  }
  TESSERA_RETURN_IF_ERROR(
      Agree(group, group.rank() == 0 ? CheckInodes(save.folder, group.size()) : absl::OkStatus()));
  const at::Tensor sums = at::tensor({save.own_bytes, int64_t{has_spare}});
  group.AllReduce(sums);
  const auto bytes = sums[0].item<int64_t>();
  const bool needs_room = sums[1].item<int64_t>() == 0;
  const bool is_full = group.rank() == 0 && needs_room && LacksDiskSpace(save.folder, bytes);
  TESSERA_RETURN_IF_ERROR(Agree(group, is_full ? NoRoom(save.folder, bytes) : absl::OkStatus()));
  return Agree(group, save.own_bytes > 0
                          ? TryFile(partial / RankFile(group.rank()), save.own_bytes, needs_room)
                          : absl::OkStatus());
}

}  // namespace

absl::Status DryRun::Run(const Group& group, CheckpointDirectory* directory) const {
  // The name is random, so that no earlier job can have left it on another host's disk.
  TESSERA_ASSIGN_OR_RETURN(
      const std::string name, FromFirstRank(group, [&]() -> absl::StatusOr<std::string> {
        std::string fresh = absl::StrCat("trial-", absl::Hex(std::random_device()()));
        TESSERA_RETURN_IF_ERROR(directory->Begin(fresh));
        return fresh;
      }));
  const fs::path partial = CheckpointDirectory::Partial(folder / name);
  absl::Status status =
      TryFiles(*this, group, partial,
               directory != nullptr && directory->HasSpare(std::numeric_limits<int64_t>::max()));
  if (directory) {
    // Some mounts of object stores cannot rename a folder.
    std::error_code error;
    fs::rename(partial, CheckpointDirectory::Partial(folder / (name + "-renamed")), error);
    status.Update(FileError("rename", partial, error));
    directory->Abandon(error ? name : name + "-renamed");
  }
  return Agree(group, status);
}

}  // namespace tessera
