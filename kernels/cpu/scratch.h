// The kernels' working memory.
#pragma once

#include <cstdint>

namespace tessera::kernels {

// Room for `count` floats, aligned for any vector. It is the calling thread's until that asks
// again.
float* Scratch(int64_t count);

}  // namespace tessera::kernels
