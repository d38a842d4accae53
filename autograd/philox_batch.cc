#include "autograd/philox_batch.h"

namespace tessera::philox {
namespace {

// The compiler vectorises it for each of these instruction sets, and the loader picks one.
[[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]] void Vectorised(
    uint64_t key, uint64_t step, uint64_t counter, Distribution distribution, float* values) {
  Draw<kBatch / kLanes>(key, step, counter, distribution, values);
}

}  // namespace

void DrawBatch(uint64_t key, uint64_t step, uint64_t counter, Distribution distribution,
               float* values) {
  Vectorised(key, step, counter, distribution, values);
}

}  // namespace tessera::philox
