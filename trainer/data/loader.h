// Reads this rank's part of each global batch, in micro-batches, and the next one meanwhile.
#pragma once

#include <c10/core/thread_pool.h>

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "models/model.h"
#include "parallel/group.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data/batch_source.h"

namespace tessera {

struct BatchOptions {
  // Of each rank, if the ranks divide a whole batch into so many `parts`.
  int64_t MicroBatches(int parts) const;

  int64_t global_size = 1;
  std::optional<int64_t> micro_size;
  uint64_t seed = 0;  // For the micro-batches.
  bool prefetch = false;
};

class Loader {
 public:
  using MicroBatches = absl::StatusOr<std::vector<MicroBatch>>;

  Loader(std::shared_ptr<const BatchSource> source, World& world, const Layout& layout,
         BatchOptions options);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  // It leaves a read that is stuck behind, so that the rank can still say why it failed.
  ~Loader();

  const BatchSource& source() const { return *part_.source; }
  int64_t batch_size() const { return part_.options.global_size; }
  int64_t micro_batches() const { return part_.options.MicroBatches(part_.count); }

  // The batch that starts at `position`, and ends at `end` if that comes first. Every rank gets the
  // same number of micro-batches, so some may be empty. It is a collective, which gives all the
  // same error.
  MicroBatches Read(int64_t position, int64_t end, int64_t step);

 private:
  // This rank's part of every batch.
  struct Part {
    MicroBatches Read(Range positions) const;

    std::shared_ptr<const BatchSource> source;
    int count;  // Into so many the ranks divide a batch.
    int index;
    BatchOptions options;
  };

  Part part_;
  Group everyone_;
  Range expected_;
  std::future<MicroBatches> ahead_;
  std::unique_ptr<c10::ThreadPool> thread_;
};

}  // namespace tessera
