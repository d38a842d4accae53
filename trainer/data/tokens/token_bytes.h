// How much text each of a tokenizer's tokens stands for, which turns a loss into bits per byte.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace tessera {

// Returns the bytes of UTF-8 for each id of a tokenizer.json. A special token has none. The result
// is empty unless the tokenizer is a byte-level one, or marks spaces as SentencePiece does.
std::vector<int32_t> TokenBytesOf(std::string_view tokenizer_json);

}  // namespace tessera
