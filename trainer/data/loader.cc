#include "trainer/data/loader.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/catching.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "parallel/timeout.h"

namespace tessera {

Loader::Loader(std::shared_ptr<const BatchSource> source, World& world, const Layout& layout,
               BatchOptions options)
    : part_{std::move(source), layout.mesh().Size(Layout::DataAxes()),
            layout.mesh().IndexInGroup(world.rank(), Layout::DataAxes()), options},
      everyone_(world.Everyone()) {
  if (options.prefetch) thread_ = std::make_unique<c10::ThreadPool>(/*pool_size=*/1);
}

Loader::~Loader() {
  if (!thread_) return;
  RunWithTimeout(std::chrono::seconds(2),
                 [thread = std::move(thread_)]() mutable { thread.reset(); });
}

int64_t BatchOptions::MicroBatches(int parts) const {
  const int64_t most = CeilDiv(global_size, parts);
  return CeilDiv(most, micro_size.value_or(most));
}

Loader::MicroBatches Loader::Read(int64_t position, int64_t end, int64_t step) {
  const auto batch_at = [&](int64_t begin) {
    return Range{begin, std::min(begin + batch_size(), end)};
  };
  return Read(batch_at(position), batch_at(batch_at(position).end), step);
}

Loader::MicroBatches Loader::Read(Range positions, Range next, int64_t step) {
  std::future<MicroBatches> ahead = std::move(ahead_);
  if (ahead.valid()) ahead.wait();
  MicroBatches batches = ahead.valid() && expected_ == positions ? ahead.get() : MicroBatches();
  // Read now if nothing was prefetched, or if the prefetch failed: its cause may be gone by now.
  if (!batches.ok()) batches = part_.Read(positions);
  TESSERA_RETURN_IF_ERROR(Agree(everyone_, batches.status()));
  if (thread_ && next.size() > 0) {
    expected_ = next;
    const auto task = std::make_shared<std::packaged_task<MicroBatches()>>(
        [part = part_, next] { return part.Read(next); });
    ahead_ = task->get_future();
    thread_->run([task] { (*task)(); });
  }
  for (MicroBatch& batch : *batches) batch.step = static_cast<uint64_t>(step);
  return batches;
}

Loader::MicroBatches Loader::Part::Read(Range positions) const {
  const Range own = SplitRange(positions.size(), count, index);
  const int64_t most = CeilDiv(positions.size(), count);
  const int64_t size = std::min(most, options.micro_size.value_or(most));
  std::vector<MicroBatch> batches;
  for (int64_t offset = 0; offset < most; offset += size) {
    const int64_t begin = std::min(own.begin + offset, own.end);
    const int64_t end = std::min(begin + size, own.end);
    TESSERA_ASSIGN_OR_RETURN(
        Batch tensors,
        Catching([&] { return source->Read({positions.begin + begin, positions.begin + end}); }));
    batches.push_back({.tensors = std::move(tensors),
                       .first_sample = begin,
                       .seed = options.seed,
                       .most_samples = std::min(size, most - offset)});
  }
  return batches;
}

}  // namespace tessera
