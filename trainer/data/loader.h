// The data loader: reads this rank's part of each global batch as micro-batches, and can prefetch
// the next batch on a background thread.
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
  // The number of micro-batches on each rank, if a global batch is split over `parts` ranks.
  int64_t MicroBatches(int parts) const;

  int64_t global_size = 1;
  std::optional<int64_t> micro_size;
  uint64_t seed = 0;  // Copied into each MicroBatch.
  bool prefetch = false;
};

class Loader {
 public:
  using MicroBatches = absl::StatusOr<std::vector<MicroBatch>>;

  Loader(std::shared_ptr<const BatchSource> source, World& world, const Layout& layout,
         BatchOptions options);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  // Abandons a prefetch that is stuck in a read, so that the rank can still report why it failed.
  ~Loader();

  const BatchSource& source() const { return *part_.source; }
  int64_t batch_size() const { return part_.options.global_size; }
  int64_t micro_batches() const { return part_.options.MicroBatches(part_.count); }

  // Reads the global batch that starts at `position`, cut short at `end`, and returns this rank's
  // micro-batches. Every rank gets the same number of them, so some may be empty. A collective: if
  // any rank fails, all return the same error.
  MicroBatches Read(int64_t position, int64_t end, int64_t step);
  // The same for batches that differ in size. `next` is the batch to prefetch, and may be empty.
  MicroBatches Read(Range positions, Range next, int64_t step);

 private:
  // This rank's part of every batch.
  struct Part {
    MicroBatches Read(Range positions) const;

    std::shared_ptr<const BatchSource> source;
    int count;  // The number of parts that a batch is split into.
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
