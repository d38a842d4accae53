#include "trainer/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "absl/time/clock.h"
#include "base/files.h"
#include "parallel/status.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

absl::Status DoesNotWork(const fs::path& folder, const std::string& cause) {
  return BadInput("Cannot lock ", folder.string(), ": ", cause,
                  ". A second run there would spoil this one's checkpoints. Use another file "
                  "system, or set checkpoint.lock to false and see to it that there is none.");
}

}  // namespace

absl::StatusOr<Descriptor> LockFolder(const fs::path& folder) {
  Descriptor lock(open((folder / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.get() < 0) return BadInput(DescribeFileError("write", folder / kLockFile));
  // A run that was killed a moment ago may not have released the lock yet.
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return DoesNotWork(folder, std::generic_category().message(errno));
    if (absl::Now() > deadline) {
      return BadInput("Another run is using ", folder.string(),
                      ". Stop it, or use another folder.");
    }
    absl::SleepFor(absl::Milliseconds(20));
  }
  TESSERA_RETURN_IF_ERROR(CheckLockHolds(folder));
  return lock;
}

absl::Status CheckLockHolds(const fs::path& folder) {
  const Descriptor again(open((folder / kLockFile).c_str(), O_RDONLY | O_CLOEXEC));
  if (flock(again.get(), LOCK_SH | LOCK_NB) != 0) return absl::OkStatus();
  return DoesNotWork(folder, "the file system grants its lock twice");
}

}  // namespace tessera
