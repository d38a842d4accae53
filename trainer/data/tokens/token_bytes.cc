#include "trainer/data/tokens/token_bytes.h"

#include <algorithm>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"

namespace tessera {
namespace {

constexpr const char* kSpaceMark = "\u2581";
constexpr size_t kMaxTokens = 1 << 24;

// A byte-level token has one character for each byte.
size_t CountCharacters(const std::string& token) {
  return std::ranges::count_if(token, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

// SentencePiece spells a byte that has no token of its own as in <0x0A>.
size_t CountBytes(const std::string& token) {
  if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) return 1;
  return absl::StrReplaceAll(token, {{kSpaceMark, " "}}).size();
}

std::vector<int32_t> Measure(const Json& tokenizer) {
  const std::string steps = DumpJson(tokenizer.value("pre_tokenizer", Json())) +
                            DumpJson(tokenizer.value("decoder", Json()));
  const bool is_byte_level = absl::StrContains(steps, R"("ByteLevel")");
  if (!is_byte_level && !absl::StrContains(steps, kSpaceMark)) return {};
  std::vector<int32_t> bytes;
  const auto set = [&](size_t id, size_t count) {
    if (id >= kMaxTokens) return;
    bytes.resize(std::max(bytes.size(), id + 1));
    bytes[id] = static_cast<int32_t>(count);
  };
  const auto measure = is_byte_level ? CountCharacters : CountBytes;
  // BPE maps tokens to ids, and Unigram lists tokens with their scores.
  const Json& vocabulary = tokenizer.at("model").at("vocab");
  for (size_t index = 0; const auto& [token, entry] : vocabulary.items()) {
    vocabulary.is_array() ? set(index++, measure(entry.at(0))) : set(entry, measure(token));
  }
  for (const Json& added : tokenizer.value("added_tokens", Json())) {
    set(added.at("id"), added.value("special", false) ? 0 : CountBytes(added.at("content")));
  }
  return bytes;
}

}  // namespace

std::vector<int32_t> TokenBytesOf(std::string_view tokenizer_json) {
  try {
    return Measure(ParseJsonObject(tokenizer_json, "").value_or(Json::object()));
  } catch (const Json::exception&) {
    return {};
  }
}

}  // namespace tessera
