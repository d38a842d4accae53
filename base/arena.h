// An allocator for CPU tensors that reuses freed memory rather than return it to the operating
// system.
//
// libtorch gets each large tensor from the operating system afresh, and faulting its pages in again
// every step can take as long as the arithmetic. The arena keeps one growing range of huge pages.
// It allocates from the smallest free gap that fits, and merges adjacent gaps, so its size stays
// near the peak of live bytes.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

namespace tessera {

// Thread-safe.
class Arena {
 public:
  // Reserves `capacity` bytes of address space. Memory is committed only as the arena grows.
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Returns a block aligned to 64 bytes, or null if there is no room.
  void* Allocate(size_t bytes);
  bool Holds(const void* block) const;
  void Free(void* block);

  size_t bytes_in_use() const;
  size_t peak_in_use() const;

 private:
  bool Extend(size_t end);
  void AddGap(size_t offset, size_t bytes);
  void RemoveGap(size_t offset);

  std::byte* base_ = nullptr;
  size_t capacity_ = 0;

  mutable std::mutex mutex_;
  size_t top_ = 0;  // Everything from this offset on is free. No gap is adjacent to it.
  size_t in_use_ = 0;
  size_t peak_in_use_ = 0;
  size_t writable_ = 0;
  std::unordered_map<size_t, size_t> blocks_;  // The size of each allocated block, by offset.
  std::map<size_t, size_t> gaps_;
  std::set<std::pair<size_t, size_t>> gaps_by_size_;
};

// Makes an arena the allocator of this process's CPU tensors. This cannot be undone.
void UseArenaForTensors();

// The bytes that tensors occupy on `device` now, and the peak so far. On the CPU these count only
// the arena, which holds no tensor smaller than 16 KiB.
int64_t TensorBytes(c10::Device device);
int64_t PeakTensorBytes(c10::Device device);

}  // namespace tessera
