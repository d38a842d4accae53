// Where the trainer's samples come from.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/model.h"
#include "parallel/range.h"
#include "trainer/data/data_file.h"

namespace tessera {

// An endless stream of samples, in which one number is the whole position of a job. What is at a
// position must depend on nothing else, and not on the rank: every layout then sees the same data.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // The samples in one pass over the data, at least 1. Validation reads the first pass.
  virtual int64_t size() const = 0;

  // An empty range must give the usual tensors, with no samples in them. The calls come one at a
  // time, but from any thread, and may be for positions that the run never gets to.
  virtual absl::StatusOr<Batch> Read(Range positions) const = 0;

  // For the rates in the metrics.
  virtual int64_t tokens_per_sample() const = 0;

  // For the head of the run's output, such as "2 files".
  virtual std::string Describe() const = 0;

  // Words that change with the samples, and with nothing else. A run resumes only on the same.
  virtual std::string Identity() const { return std::to_string(size()) + " samples"; }

  // The files that it reads, always in one order. The trainer hashes them in the background, and so
  // notices any change, which an Identity that is quick to compute may miss.
  virtual std::vector<FileSet> Files() const { return {}; }

  // The sources that it mixes, or itself.
  virtual std::vector<const BatchSource*> Parts() const { return {this}; }
};

}  // namespace tessera
