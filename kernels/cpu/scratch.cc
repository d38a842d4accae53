#include "kernels/cpu/scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "parallel/range.h"

namespace tessera::kernels {

float* Scratch(int64_t count) {
  // With small pages, a packed block would map unevenly onto the cache's sets.
  constexpr int64_t kHugePage = 2 << 20;
  thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, &std::free);
  thread_local int64_t capacity = 0;
  if (const int64_t bytes = RoundUp(count * int64_t{sizeof(float)}, kHugePage); bytes > capacity) {
    capacity = 0;
    memory.reset(std::aligned_alloc(kHugePage, bytes));
    if (!memory) throw std::bad_alloc();
    madvise(memory.get(), bytes, MADV_HUGEPAGE);
    capacity = bytes;
  }
  return static_cast<float*>(memory.get());
}

}  // namespace tessera::kernels
