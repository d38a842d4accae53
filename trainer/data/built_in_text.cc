#include "trainer/data/built_in_text.h"

namespace tessera {
namespace {

// NOLINTNEXTLINE(modernize-avoid-c-arrays): the build decides its length.
constexpr uint8_t kText[] = {
#include "trainer/data/built_in_text.inc"
};

}  // namespace

TokenFile BuiltInText(bool held_out) {
  const MappedFile all{"the built-in text", {reinterpret_cast<const char*>(kText), sizeof kText}};
  const int64_t cut = std::ssize(kText) / 10 * 9;
  return {held_out ? TokenArray(all, cut, std::ssize(kText) - cut, {})
                   : TokenArray(all, 0, cut, {})};
}

}  // namespace tessera
