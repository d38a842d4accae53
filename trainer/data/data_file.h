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
  // Notes the file's size and its time of modification.
  static absl::StatusOr<DataFile> Open(const std::string& name);
  static DataFile InMemory(std::string name, std::string bytes);

  const std::string& name() const;
  int64_t size() const;
  int64_t time() const;  // In nanoseconds.

  // The error is kDataLoss if the file no longer has the noted size and time.
  absl::StatusOr<std::string> Read(Range bytes) const;
  absl::Status CheckUnchanged() const;

  // Its first bytes, or all if it has fewer.
  absl::StatusOr<std::string> ReadHead(int64_t bytes) const;

  // The time that it has now. It is an error if it has gone or has another size.
  absl::StatusOr<int64_t> CurrentTime() const;
  // Notes a new time, for a caller that checks the content in another way.
  void AcceptTime(int64_t time) const;

  // The error that says so.
  absl::Status Changed() const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

// Files that are read together, such as tokens with their label mask.
struct FileSet {
  std::vector<DataFile> files;
  // Reads them through, unless it is stopped. The hash is of what the samples take from them, so
  // that no format changes it. Checkpoints hold it, so it must never change.
  std::function<absl::StatusOr<uint32_t>(const std::stop_token&)> hash;
};

}  // namespace tessera
