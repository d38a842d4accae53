#include "trainer/data/loader.h"

#include <algorithm>
#include <utility>

#include "parallel/status.h"
#include "trainer/base/agree.h"

namespace tessera {

Loader::Loader(std::shared_ptr<const BatchSource> source, World& world, const Layout& layout,
               BatchOptions options)
    : source_(std::move(source)),
      everyone_(world.Everyone()),
      parts_(layout.mesh().Size(Layout::DataAxes())),
      part_(layout.mesh().IndexInGroup(world.rank(), Layout::DataAxes())),
      options_(options) {
  if (options.prefetch) thread_.emplace(/*pool_size=*/1);
}

int64_t BatchOptions::MicroBatches(int parts) const {
  const int64_t most = CeilDiv(global_size, parts);
  return CeilDiv(most, micro_size.value_or(most));
}

Loader::MicroBatches Loader::Read(int64_t position, int64_t end, int64_t step) {
  const auto batch_at = [&](int64_t begin) {
    return Range{begin, std::min(begin + options_.global_size, end)};
  };
  const Range positions = batch_at(position);
  std::future<MicroBatches> ahead = std::move(ahead_);
  if (ahead.valid()) ahead.wait();
  MicroBatches batches =
      ahead.valid() && expected_ == positions ? ahead.get() : ReadOwnPart(positions);
  TESSERA_RETURN_IF_ERROR(Agree(everyone_, batches.status()));
  if (thread_ && positions.end < end) {
    expected_ = batch_at(positions.end);
    const auto task = std::make_shared<std::packaged_task<MicroBatches()>>(
        [this, next = expected_] { return ReadOwnPart(next); });
    ahead_ = task->get_future();
    thread_->run([task] { (*task)(); });
  }
  for (MicroBatch& batch : *batches) batch.step = static_cast<uint64_t>(step);
  return batches;
}

Loader::MicroBatches Loader::ReadOwnPart(Range positions) const {
  const Range own = SplitRange(positions.size(), parts_, part_);
  const int64_t most = CeilDiv(positions.size(), parts_);
  const int64_t size = std::min(most, options_.micro_size.value_or(most));
  std::vector<MicroBatch> batches;
  for (int64_t offset = 0; offset < most; offset += size) {
    const int64_t begin = std::min(own.begin + offset, own.end);
    const int64_t end = std::min(begin + size, own.end);
    TESSERA_ASSIGN_OR_RETURN(Batch tensors,
                             source_->Read({positions.begin + begin, positions.begin + end}));
    batches.push_back({.tensors = std::move(tensors),
                       .first_sample = begin,
                       .seed = options_.seed,
                       .most_samples = std::min(size, most - offset)});
  }
  return batches;
}

}  // namespace tessera
