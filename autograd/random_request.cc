#include "autograd/random_request.h"

namespace tessera {

// FNV-1a over the seed's bytes and the name's. Runs depend on its values, so it must never change.
uint64_t HashOf(const RandomKey& key) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto add = [&hash](uint8_t byte) { hash = (hash ^ byte) * 0x100000001b3; };
  for (int shift = 0; shift < 64; shift += 8) add(key.seed >> shift);
  for (const char letter : key.name) add(letter);
  return hash;
}

philox::Request RequestFor(const RandomKey& key, philox::Distribution distribution, const Box& box,
                           Range elements) {
  const auto dims = static_cast<int>(box.ranges.size());
  TORCH_CHECK(dims <= philox::Request::kMaxDims, "A random tensor on a GPU may have ",
              philox::Request::kMaxDims, " dims, not ", dims);
  philox::Request request{HashOf(key),    key.step,        distribution,
                          elements.begin, elements.size(), dims};
  for (int dim = 0; dim < dims; ++dim) {
    request.sizes[dim] = box.ranges[dim].size();
    request.begins[dim] = box.ranges[dim].begin;
    request.whole_sizes[dim] = box.whole_shape[dim];
  }
  return request;
}

}  // namespace tessera
