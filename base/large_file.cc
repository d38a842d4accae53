#include "base/large_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/time/time.h"
#include "base/files.h"
#include "base/heartbeat.h"
#include "parallel/status.h"

namespace tessera {
namespace {

bool IsDiskFull() { return errno == ENOSPC || errno == EDQUOT; }

}  // namespace

Descriptor::Descriptor(int fd)
    : fd_(new int(fd), [](const int* held) {
        if (*held >= 0) close(*held);
        delete held;
      }) {}

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  InputFile file;
  file.path_ = path;
  file.descriptor_ = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (file.descriptor_.get() < 0) return BadInput(DescribeFileError("read", path));
  TESSERA_RETURN_IF_ERROR(file.Refresh());
  return file;
}

absl::Status InputFile::Refresh() {
  struct stat facts{};
  if (fstat(descriptor_.get(), &facts) != 0) return BadInput(DescribeFileError("read", path_));
  if (!S_ISREG(facts.st_mode)) return BadInput(path_.string(), " is not a regular file.");
  size_ = facts.st_size;
  time_ = absl::ToUnixNanos(absl::TimeFromTimespec(facts.st_mtim));
  identity_ = {facts.st_dev, facts.st_ino};
  return absl::OkStatus();
}

absl::Status InputFile::Read(int64_t offset, int64_t bytes, void* target) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_.get(), static_cast<char*>(target) + done, bytes - done, offset + done);
    if (count == 0) return BadInput(path_.string(), " is cut short at ", offset + done, " bytes.");
    if (count < 0 && errno != EINTR) return BadInput(DescribeFileError("read", path_));
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) Fail();
}

void OutputFile::Append(std::string_view bytes) {
  written_.crc32c = absl::ExtendCrc32c(written_.crc32c, bytes);
  written_.bytes += std::ssize(bytes);
  while (error_.ok() && !bytes.empty()) {
    // Syncing as it goes keeps Finish short, so that a slow disk is not taken for one that hangs.
    constexpr int64_t kSyncBytes = 1 << 29;
    const ssize_t count =
        write(descriptor_.get(), bytes.data(), std::min<size_t>(bytes.size(), kSyncBytes));
    if (count < 0 && errno != EINTR) Fail();
    if (count <= 0) continue;
    bytes.remove_prefix(count);
    unsynced_ += count;
    if (unsynced_ >= kSyncBytes) {
      unsynced_ = 0;
      if (fdatasync(descriptor_.get()) != 0) Fail();
    }
    Heartbeat();
  }
}

void OutputFile::Reserve(int64_t bytes, bool allocate) {
  if (error_.ok() && ftruncate(descriptor_.get(), bytes) != 0) Fail();
  if (error_.ok() && allocate && fallocate(descriptor_.get(), 0, 0, bytes) != 0 && IsDiskFull()) {
    Fail();
  }
}

absl::StatusOr<FileSummary> OutputFile::Finish() {
  if (error_.ok() && fsync(descriptor_.get()) != 0) Fail();
  descriptor_ = Descriptor();
  TESSERA_RETURN_IF_ERROR(error_);
  return written_;
}

void OutputFile::Fail() {
  const auto code =
      IsDiskFull() ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnavailable;
  error_ = {code, DescribeFileError("write", path_)};
}

}  // namespace tessera
