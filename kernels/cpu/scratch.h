// The kernels' working memory.
#pragma once

#include <cstdint>

namespace tessera::kernels {

// Returns uninitialized space for `count` floats, aligned for any vector type. It belongs to the
// calling thread, and is valid until that thread's next call.
float* Scratch(int64_t count);

}  // namespace tessera::kernels
