// DPO's reference model, which is the model that the run started from. No copy of it is kept.
//
// If all that is trained are adapters that started as no change, each step runs the model with the
// adapters off. Otherwise the margins of all pairs are computed once, before the first step, and
// checkpoints store them by the pairs' content.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "trainer/data/loader.h"
#include "trainer/job/runner.h"

namespace tessera {

// Gets the samples that are done, and their total. An error cancels the work. It must return the
// same on all ranks.
using OnProgress = std::function<absl::Status(int64_t done, int64_t total)>;

class ReferenceMargins {
 public:
  // `stored` is from ToBytes. If it is empty, the adapters are switched off until Add is called.
  ReferenceMargins(Group everyone, const std::string& stored);

  // Computes and keeps the margins of the loader's first epoch. A collective.
  absl::Status Add(Runner& runner, Loader& loader, const OnProgress& on_progress);

  // Puts the reference's margins into each micro-batch. A collective.
  absl::Status Attach(Runner& runner, std::vector<MicroBatch>& batches) const;

  std::string ToBytes() const;

 private:
  void AddBytes(const std::string& bytes);
  absl::StatusOr<at::Tensor> LookUp(const Batch& batch) const;

  Group everyone_;
  std::optional<std::map<uint64_t, double>> margins_;  // By the hash of the pair.
};

}  // namespace tessera
