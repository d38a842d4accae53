#include "trainer/planner/simulated_device.h"

#include <c10/core/Allocator.h>

#include <mutex>
#include <new>
#include <utility>

namespace tessera {

struct SimulatedDevice::Ledger {
  struct Entry {
    double time;
    int64_t bytes;
    size_t block;
  };

  void Add(size_t block, int64_t bytes) {
    entries.push_back({*clock, bytes, block});
    in_use += bytes;
  }

  std::shared_ptr<const double> clock;
  std::vector<Entry> entries;
  std::vector<MemoryUse> uses;  // By block. The last label applies to a block's whole lifetime.
  int64_t in_use = 0;
};

namespace {

// What a meta tensor has in place of memory.
struct Block {
  static void Delete(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (block) block->ledger->Add(block->number, -block->bytes);
  }

  std::shared_ptr<SimulatedDevice::Ledger> ledger;
  size_t number;
  int64_t bytes;
};

}  // namespace

class SimulatedDevice::Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Block* block = nullptr;
    if (const auto* device = dynamic_cast<SimulatedDevice*>(Current()); device && bytes > 0) {
      Ledger& ledger = *device->ledger_;
      block = new Block{device->ledger_, ledger.uses.size(), static_cast<int64_t>(bytes)};
      ledger.uses.push_back(MemoryUse::kActivations);
      ledger.Add(block->number, block->bytes);
    }
    return {nullptr, block, &Block::Delete, c10::kMeta};
  }

  void copy_data(void* /*target*/, const void* /*source*/, size_t /*bytes*/) const override {}
};

SimulatedDevice::SimulatedDevice(const Hardware& hardware, std::optional<int64_t> limit)
    : Simulation(hardware.capability()),
      hardware_(hardware),
      limit_(limit),
      ledger_(std::make_shared<Ledger>(clock_)) {
  static std::once_flag once;
  std::call_once(once, [] { c10::SetAllocator(c10::kMeta, new Allocator, /*priority=*/1); });
}

std::vector<SimulatedDevice::Change> SimulatedDevice::Changes() const {
  std::vector<Change> changes;
  changes.reserve(ledger_->entries.size());
  for (const auto& [time, bytes, block] : ledger_->entries) {
    changes.push_back({time, bytes, ledger_->uses[block]});
  }
  return changes;
}

void SimulatedDevice::Spend(const Cost& cost) {
  *clock_ += hardware_.Seconds(cost);
  ++launches_.all;
  if (cost.kind == Cost::Kind::kPass) {
    ++launches_.passes;
    launches_.pass_bytes += cost.bytes;
  }
  if (!limit_ || ledger_->in_use <= *limit_) return;
  is_full_ = true;
  throw std::bad_alloc();
}

void SimulatedDevice::Label(const at::Storage& storage, MemoryUse use) {
  if (const auto* block = storage.data_ptr().cast_context<Block>(&Block::Delete)) {
    block->ledger->uses[block->number] = use;
  }
}

}  // namespace tessera
