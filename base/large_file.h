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

// Closes a file descriptor with its last copy.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1);

  int get() const { return *fd_; }

 private:
  std::shared_ptr<const int> fd_;
};

class InputFile {
 public:
  // It must be a regular file.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  // Takes its size and time anew.
  absl::Status Refresh();

  int64_t size() const { return size_; }
  int64_t time() const { return time_; }  // Of its last modification, in nanoseconds.
  // The same for all names of one file.
  std::pair<uint64_t, uint64_t> identity() const { return identity_; }

  // It is an error if the file ends first.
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

// After an error it writes nothing more, and Finish reports it. So a writer that others send to can
// go on receiving. The error is kResourceExhausted if the disk or the user's quota is full.
class OutputFile {
 public:
  // It never replaces a file.
  explicit OutputFile(std::filesystem::path path);

  void Append(std::string_view bytes);
  // In place of appending, finds out whether the file could have so many bytes. It takes their room
  // on the disk if it is to `allocate`, and the file system can.
  void Reserve(int64_t bytes, bool allocate);
  // Waits until all is on the disk.
  absl::StatusOr<FileSummary> Finish();

 private:
  void Fail();

  std::filesystem::path path_;
  Descriptor descriptor_;
  FileSummary written_;
  absl::Status error_;
};

}  // namespace tessera
