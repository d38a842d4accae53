// The element types of the CPU kernels.
//
// The kernels are loops over contiguous memory on the calling thread. Highway compiles each for
// several instruction sets and picks one at run time. A template's T is float or BFloat16.
#pragma once

#include <hwy/base.h>

namespace tessera::kernels {

using BFloat16 = hwy::bfloat16_t;

// Whether the processor has bfloat16 multiply instructions. Returns false if a test has restricted
// Highway to an older instruction set.
bool HasBFloat16Instructions();

}  // namespace tessera::kernels
