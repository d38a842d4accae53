#include "trainer/planner/simulated_device.h"

#include <c10/core/Allocator.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <utility>

#include "autograd/ops/side_copy.h"

namespace tessera {

struct SimulatedDevice::Ledger {
  struct Entry {
    double time;
    int64_t bytes;
    size_t block;
  };

  void Add(size_t block, int64_t bytes) {
    entries.push_back({clock->now, bytes, block});
    if (uses[block] != MemoryUse::kHost) in_use += bytes;
  }

  std::shared_ptr<const SimulatedClock> clock;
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
      ledger.uses.push_back(device->IsOnHost() ? MemoryUse::kHost : MemoryUse::kActivations);
      ledger.Add(block->number, block->bytes);
    }
    // An address at which any access faults. It is not null, because views add their offsets to it.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<void*>(uintptr_t{1} << 62), block, &Block::Delete, c10::kMeta};
  }

  void copy_data(void* /*target*/, const void* /*source*/, size_t /*bytes*/) const override {}
};

SimulatedDevice::SimulatedDevice(const Hardware& hardware, const Options& options)
    : Simulation(hardware.capability()),
      hardware_(hardware),
      options_(options),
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
  if (is_aside_) return;
  if (IsOnHost() && cost.kind == Cost::Kind::kPass) {
    return Advance(hardware_.SecondsOnHost(cost.bytes), TimeSpent::kOffload);
  }
  double seconds = hardware_.Seconds(cost) * hardware_.SlowestOf(options_.ranks);
  const double share = hardware_.collective_share();
  seconds +=
      share * std::clamp(clock_->communicates_until - clock_->now, 0.0, seconds / (1 - share));
  using enum Cost::Kind;
  const bool is_matmul = cost.kind == kMatmul || cost.kind == kGroupedMatmul;
  const TimeSpent::Kind other = cost.kind == kPass ? TimeSpent::kPasses : TimeSpent::kAttention;
  Advance(seconds, is_matmul ? TimeSpent::kMatmuls : other);
  ++launches_.all;
  if (cost.kind == Cost::Kind::kPass) {
    Launches::Passes& passes = launches_.by_kernel[cost.name];
    ++passes.count;
    passes.bytes += cost.bytes;
  }
  if (!options_.memory_limit || ledger_->in_use <= *options_.memory_limit) return;
  is_full_ = true;
  throw std::bad_alloc();
}

double SimulatedDevice::CopyAside(double bytes, bool to_host, const std::function<void()>& run) {
  double& until = copies_until_[to_host ? 1 : 0];
  until = std::max(until, clock_->now) + hardware_.SecondsToHost(bytes);
  const double now = std::exchange(clock_->now, until);
  is_aside_ = true;
  run();
  is_aside_ = false;
  clock_->now = now;
  return until;
}

void SimulatedDevice::WaitUntil(double time) {
  if (time > clock_->now) Advance(time - clock_->now, TimeSpent::kOffload);
}

void SimulatedDevice::Advance(double seconds, TimeSpent::Kind kind) {
  stretches_.push_back({clock_->now, seconds, kind});
  clock_->now += seconds;
}

// A CPU is its own host.
bool SimulatedDevice::IsOnHost() const { return hardware_.is_gpu() && ops::OnHost::IsOn(); }

void SimulatedDevice::Label(const at::Storage& storage, MemoryUse use) {
  if (const auto* block = storage.data_ptr().cast_context<Block>(&Block::Delete)) {
    MemoryUse& own = block->ledger->uses[block->number];
    if (own != MemoryUse::kHost) own = use;
  }
}

}  // namespace tessera
