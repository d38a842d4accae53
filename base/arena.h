// Memory for tensors that is reused rather than returned.
//
// libtorch gets each large tensor from the kernel afresh, and faulting its pages in again every
// step can take as long as the arithmetic. The arena keeps one growing range of huge pages. It
// gives out the smallest gap that fits, and merges gaps, so that it stays near the peak of live
// bytes.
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

// Any thread may use it.
class Arena {
 public:
  // Reserves addresses, not memory.
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Aligned to 64 bytes. Null if there is no room.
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
  size_t top_ = 0;  // All is free from here on. No gap touches it.
  size_t in_use_ = 0;
  size_t peak_in_use_ = 0;
  size_t writable_ = 0;
  std::unordered_map<size_t, size_t> blocks_;  // Offset to bytes.
  std::map<size_t, size_t> gaps_;
  std::set<std::pair<size_t, size_t>> gaps_by_size_;
};

// Makes an arena the allocator of this process's CPU tensors, for good.
void UseArenaForTensors();

// What tensors take on a device just now, and the most so far. On the CPU that is of the arena,
// which has none below 16 KiB.
int64_t TensorBytes(c10::Device device);
int64_t PeakTensorBytes(c10::Device device);

}  // namespace tessera
