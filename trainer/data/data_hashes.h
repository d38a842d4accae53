// Ensures that a run keeps training on the data that it began with, also after it resumes.
//
// A background thread on the first rank hashes each FileSet once, while the run trains. Checkpoints
// store each hash with a "stamp": a checksum of the files' names, sizes and modification times.
// Files whose stamp changes, during a run or before it resumes, are hashed again. So data files may
// be copied, converted or touched, but not edited.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "parallel/group.h"
#include "trainer/data/data_file.h"

namespace tessera {

class DataHashes {
 public:
  // `stored` is what ToText returned for the checkpoint that the run resumes from, or empty. No
  // call waits longer than `patience` for the hashing thread.
  DataHashes(Group everyone, std::vector<FileSet> training, std::vector<FileSet> validation,
             std::string_view stored, std::chrono::milliseconds patience);
  DataHashes(const DataHashes&) = delete;
  DataHashes& operator=(const DataHashes&) = delete;
  ~DataHashes();

  // Waits for the files that are being hashed again, and returns an error on every rank if one has
  // changed. Hashing that outlasts `patience` continues in the background. A collective.
  absl::Status Verify() const;

  // Handles `error`, the kDataLoss of a read: accepts the files' new modification times, and
  // verifies their content. If this succeeds, the read may be retried. A collective.
  absl::Status Recheck(const absl::Status& error);

  // The remaining methods are meaningful on the first rank only.

  bool has_found_change() const;
  bool is_verifying() const;
  // The number of training FileSets for which `stored` has neither a hash nor a matching stamp.
  int64_t unknown() const { return unknown_; }

  // Returns a line for each training FileSet: its stamp, and its hash if known. It waits for the
  // hashes, but only until `patience` after construction.
  std::string ToText() const;

 private:
  struct Shared;

  Group everyone_;
  std::chrono::milliseconds patience_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  size_t training_sets_;
  int64_t unknown_ = 0;
  std::shared_ptr<Shared> shared_;  // Shared with the hashing thread.
  std::jthread thread_;
};

}  // namespace tessera
