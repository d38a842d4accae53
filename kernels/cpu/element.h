// The kernels are loops over contiguous memory on the calling thread. Highway compiles each for
// several instruction sets and picks one at run time. A template's T is float or BFloat16.
#pragma once

#include <hwy/base.h>

namespace tessera::kernels {

using BFloat16 = hwy::bfloat16_t;

// Whether the processor can multiply in bfloat16, unless a test has set Highway back to before
// that.
bool HasBFloat16Instructions();

}  // namespace tessera::kernels
