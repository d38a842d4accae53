// The interface through which the trainer reads samples.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/model.h"
#include "parallel/range.h"
#include "trainer/data/data_file.h"

namespace tessera {

// An endless stream of samples, indexed by position, so that one integer is a job's whole data
// state. A sample must depend only on its position, never on the rank or on earlier reads. Every
// parallel layout then sees the same data.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // The number of samples in one epoch, at least 1. Validation reads the first epoch.
  virtual int64_t size() const = 0;

  // Returns the samples at `positions`. For an empty range it must return the usual tensors, with
  // zero samples. Calls never overlap, but may come from any thread, and prefetching may ask for
  // positions that the run never reaches.
  virtual absl::StatusOr<Batch> Read(Range positions) const = 0;

  // Used for the throughput metrics.
  virtual int64_t tokens_per_sample() const = 0;

  // How many of the tokens of a batch from this source are padding, which those metrics leave out.
  // A source that never pads returns nullopt.
  virtual std::optional<int64_t> CountPadding(const Batch&) const { return std::nullopt; }

  // Whether each token is one byte of a text, so that the loss can be given in bits per byte.
  virtual bool tokens_are_bytes() const { return false; }

  // A description for the start of the run's output, such as "2 files".
  virtual std::string Describe() const = 0;

  // A fingerprint that changes when the samples do, and not otherwise. A run resumes only if it
  // equals the one in the checkpoint.
  virtual std::string Identity() const { return std::to_string(size()) + " samples"; }

  // The files that the source reads, always in the same order. The trainer hashes them in the
  // background, and so notices changes that a cheap Identity may miss.
  virtual std::vector<FileSet> Files() const { return {}; }

  // The sources that this one mixes, or just this source if it is not a mixture.
  virtual std::vector<const BatchSource*> Parts() const { return {this}; }
};

}  // namespace tessera
