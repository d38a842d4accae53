// The arithmetic of a reduction on the CPU.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>

#include "parallel/backend.h"

namespace tessera {

// Reduces `count` elements of each source, in the sources' order, into `target`, which may alias a
// source. Types narrower than float32 are reduced in float32. NaN always propagates, in a maximum
// or minimum too. `target_type` is `source_type` or a wider floating-point type. Runs on the
// calling thread alone.
void ReduceInto(void* target, c10::ScalarType target_type, std::span<const void* const> sources,
                c10::ScalarType source_type, int64_t count, ReduceOp op);

}  // namespace tessera
