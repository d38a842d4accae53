#include "base/arena.h"

#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <iterator>

#include "parallel/cuda/runtime.h"

namespace tessera {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

size_t RoundUp(size_t bytes, size_t multiple) {
  return (bytes + multiple - 1) / multiple * multiple;
}

// Never destroyed: static tensors may be freed after any destructor has run.
Arena& TensorArena() {
  static auto* const arena = new Arena(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return *arena;
}

class ArenaAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    // Small blocks go to malloc. It is faster for them, and in the arena they would keep
    // neighbouring gaps from merging.
    constexpr size_t kSmallest = 16 << 10;
    void* block = bytes >= kSmallest ? TensorArena().Allocate(bytes) : nullptr;
    if (block == nullptr) block = c10::alloc_cpu(bytes);
    return {block, block, &Delete, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Delete; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  static void Delete(void* block) {
    if (TensorArena().Holds(block)) {
      TensorArena().Free(block);
    } else {
      c10::free_cpu(block);
    }
  }
};

}  // namespace

Arena::Arena(size_t capacity) {
  capacity = RoundUp(capacity, kHugePage);
  void* const range = mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return;
  madvise(range, capacity, MADV_HUGEPAGE);
  base_ = static_cast<std::byte*>(range);
  capacity_ = capacity;
}

Arena::~Arena() {
  if (base_ != nullptr) munmap(base_, capacity_);
}

void* Arena::Allocate(size_t bytes) {
  if (bytes > capacity_) return nullptr;
  bytes = RoundUp(std::max<size_t>(bytes, 1), kAlignment);
  const std::scoped_lock lock(mutex_);
  size_t offset = top_;
  if (const auto best = gaps_by_size_.lower_bound({bytes, 0}); best != gaps_by_size_.end()) {
    const size_t spare = best->first - bytes;
    offset = best->second;
    RemoveGap(offset);
    if (spare > 0) AddGap(offset + bytes, spare);
  } else if (!Extend(top_ + bytes)) {
    return nullptr;
  }
  blocks_[offset] = bytes;
  in_use_ += bytes;
  peak_in_use_ = std::max(peak_in_use_, in_use_);
  return base_ + offset;
}

bool Arena::Holds(const void* block) const {
  const std::less<> before;
  return !before(block, base_) && before(block, base_ + capacity_);
}

void Arena::Free(void* block) {
  const std::scoped_lock lock(mutex_);
  size_t begin = static_cast<std::byte*>(block) - base_;
  size_t end = begin + blocks_.extract(begin).mapped();
  in_use_ -= end - begin;
  if (const auto after = gaps_.find(end); after != gaps_.end()) {
    end += after->second;
    RemoveGap(after->first);
  }
  if (const auto next = gaps_.lower_bound(begin); next != gaps_.begin()) {
    if (const auto [offset, bytes] = *std::prev(next); offset + bytes == begin) {
      begin = offset;
      RemoveGap(offset);
    }
  }
  if (end == top_) {
    top_ = begin;
  } else {
    AddGap(begin, end - begin);
  }
}

size_t Arena::bytes_in_use() const {
  const std::scoped_lock lock(mutex_);
  return in_use_;
}

size_t Arena::peak_in_use() const {
  const std::scoped_lock lock(mutex_);
  return peak_in_use_;
}

bool Arena::Extend(size_t end) {
  if (end > capacity_) return false;
  if (end > writable_) {
    const size_t wanted = RoundUp(end, kHugePage);
    if (mprotect(base_ + writable_, wanted - writable_, PROT_READ | PROT_WRITE) != 0) return false;
    writable_ = wanted;
  }
  top_ = end;
  return true;
}

void Arena::AddGap(size_t offset, size_t bytes) {
  gaps_[offset] = bytes;
  gaps_by_size_.emplace(bytes, offset);
}

void Arena::RemoveGap(size_t offset) {
  gaps_by_size_.erase({gaps_.extract(offset).mapped(), offset});
}

void UseArenaForTensors() {
  static auto* const allocator = new ArenaAllocator;
  c10::SetCPUAllocator(allocator, /*priority=*/1);
  // The BLAS libraries take their scratch space from malloc, so make malloc keep freed memory too.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

int64_t TensorBytes(c10::Device device) {
  return device.is_cuda() ? cuda::AllocatedBytes(device)
                          : static_cast<int64_t>(TensorArena().bytes_in_use());
}

int64_t PeakTensorBytes(c10::Device device) {
  return device.is_cuda() ? cuda::PeakAllocatedBytes(device)
                          : static_cast<int64_t>(TensorArena().peak_in_use());
}

}  // namespace tessera
