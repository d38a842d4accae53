#include "trainer/data/built_in_text.h"

namespace tessera {
namespace {

// NOLINTNEXTLINE(modernize-avoid-c-arrays): the build decides its length.
constexpr uint8_t kText[] = {
#include "trainer/data/built_in_text.inc"
};

}  // namespace

TokenFile BuiltInText(bool held_out) {
  const std::span<const uint8_t> all = kText;
  const size_t cut = all.size() / 10 * 9;
  return {"the built-in text", held_out ? all.subspan(cut) : all.first(cut)};
}

}  // namespace tessera
