// A loop on libtorch's threads. at::parallel_for would not do: it is inline, and runs on one thread
// in code that was not compiled for libtorch's own OpenMP runtime.
#pragma once

#include <cstdint>
#include <functional>

#include "parallel/range.h"

namespace tessera::ops {

// Calls `body` on ranges that together cover [0, size), with at least `grain` indices per thread.
void ParallelFor(int64_t size, int64_t grain, const std::function<void(Range)>& body);

// The same over rows, with a grain to suit their `width`.
void ForRows(int64_t rows, int64_t width, const std::function<void(Range)>& body);

}  // namespace tessera::ops
