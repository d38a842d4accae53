// Holds a run to the data that it began with, whatever becomes of the files.
//
// A thread of the first rank hashes each FileSet once, while the run trains. Checkpoints keep each
// hash with a stamp of the files' sizes and times. Files whose stamp changes, between two starts
// or during one, are hashed again, so they may be copied, converted or touched, but not edited.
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
  // `stored` is what ToText gave for the checkpoint that the run resumes from, or empty. No call
  // waits longer than `patience` for the thread.
  DataHashes(Group everyone, std::vector<FileSet> training, std::vector<FileSet> validation,
             std::string_view stored, std::chrono::milliseconds patience);
  DataHashes(const DataHashes&) = delete;
  DataHashes& operator=(const DataHashes&) = delete;
  ~DataHashes();

  // Waits for the files that are being hashed again, and gives every rank the error if one has
  // changed. What takes longer goes on in the background. A collective.
  absl::Status Verify() const;

  // For `error`, the kDataLoss of a read: takes the files' new times, and verifies their content.
  // If it succeeds, the read may be tried again. A collective.
  absl::Status Recheck(const absl::Status& error);

  // The rest is the first rank's.

  bool has_found_change() const;
  bool is_verifying() const;
  // The training's sets that `stored` can vouch for neither by a stamp nor by a hash.
  int64_t unknown() const { return unknown_; }

  // A line for each of the training's sets: its stamp, and its hash if that is known. It waits for
  // the hashes only until `patience` after the start.
  std::string ToText() const;

 private:
  struct Shared;

  Group everyone_;
  std::chrono::milliseconds patience_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  size_t training_sets_;
  int64_t unknown_ = 0;
  std::shared_ptr<Shared> shared_;  // With the thread.
  std::jthread thread_;
};

}  // namespace tessera
