// A file that samples are read from, which notices if it is changed or taken away during a run.
//
// It holds neither a descriptor nor a mapping, so a corpus may have any number of files. Copies of
// a DataFile share their state, and any thread may use them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/range.h"

namespace tessera {

class DataFile {
 public:
  // Records the file's size and modification time.
  static absl::StatusOr<DataFile> Open(const std::string& name);
  static DataFile InMemory(std::string name, std::string bytes);

  const std::string& name() const;
  int64_t size() const;
  int64_t time() const;  // The recorded modification time, in nanoseconds.

  // Both return kDataLoss if the file no longer has the recorded size and modification time.
  absl::StatusOr<std::string> Read(Range bytes) const;
  absl::Status CheckUnchanged() const;

  // Reads the first `bytes` bytes, or the whole file if it is shorter.
  absl::StatusOr<std::string> ReadHead(int64_t bytes) const;

  // Returns the modification time on disk now. It is an error if the file is gone or its size
  // changed.
  absl::StatusOr<int64_t> CurrentTime() const;
  // Records a new modification time, for a caller that verifies the content in another way.
  void AcceptTime(int64_t time) const;

  // Returns the kDataLoss error that reports that this file has changed.
  absl::Status Changed() const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

// Files that are read together, such as tokens with their label mask.
struct FileSet {
  std::vector<DataFile> files;
  // Reads the files in full, unless a stop is requested. It hashes the decoded content that samples
  // use, so converting to another file format does not change the hash. Checkpoints store the hash,
  // so its definition must never change.
  std::function<absl::StatusOr<uint32_t>(const std::stop_token&)> hash;
};

}  // namespace tessera
