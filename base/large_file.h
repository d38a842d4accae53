// Files that are read or written a part at a time. Errors name the file and the cause.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/statusor.h"

namespace tessera {

// A shared file descriptor, which is closed when its last copy is destroyed.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1);

  int get() const { return *fd_; }

 private:
  std::shared_ptr<const int> fd_;
};

// A file that is open for reading at any offset.
class InputFile {
 public:
  // `path` must be a regular file.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  // Reads the file's size and modification time again.
  absl::Status Refresh();

  int64_t size() const { return size_; }
  int64_t time() const { return time_; }  // Of its last modification, in nanoseconds.
  // The device and inode, which are the same for all paths to one file.
  std::pair<uint64_t, uint64_t> identity() const { return identity_; }

  // Reads `bytes` bytes at `offset` into `target`. It is an error if the file ends first.
  absl::Status Read(int64_t offset, int64_t bytes, void* target) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  int64_t size_ = 0;
  int64_t time_ = 0;
  std::pair<uint64_t, uint64_t> identity_;
};

struct FileSummary {
  int64_t bytes = 0;
  absl::crc32c_t crc32c{0};
};

// A new file that is written from start to end. After an error it writes nothing more, and Finish
// reports the error. So a rank that writes what other ranks send it can go on receiving. The error
// is kResourceExhausted if the disk or the user's quota is full.
class OutputFile {
 public:
  // Creates the file. It is an error if the file already exists.
  explicit OutputFile(std::filesystem::path path);

  void Append(std::string_view bytes);
  // Used instead of Append, to test whether the file could grow to `bytes`. With `allocate`, it
  // also claims that space on the disk, if the file system supports that.
  void Reserve(int64_t bytes, bool allocate);
  // Waits until everything is on the disk, and closes the file. Returns the size and checksum of
  // what was appended, or the first error.
  absl::StatusOr<FileSummary> Finish();

 private:
  void Fail();

  std::filesystem::path path_;
  Descriptor descriptor_;
  FileSummary written_;
  int64_t unsynced_ = 0;
  absl::Status error_;
};

}  // namespace tessera
