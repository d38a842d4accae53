#include "trainer/base/json.h"

#include <string>

#include "absl/strings/match.h"
#include "parallel/status.h"
#include "trainer/base/files.h"

namespace tessera {
namespace {

constexpr int kDeepest = 64;
constexpr int64_t kMostBytes = 100'000'000;

// The parser takes any depth, but copying or printing a value recurses.
bool IsTooDeep(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= kDeepest; ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      if (text[i] == '[' || text[i] == '{') ++depth;
      if (text[i] == ']' || text[i] == '}') --depth;
    }
  }
  return depth > kDeepest;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text, std::string_view name) {
  if (absl::StrContains(text, '\0')) {
    return BadInput(name, " is not JSON in UTF-8: it is binary, or UTF-16.");
  }
  if (IsTooDeep(text)) return BadInput(name, " is nested more than ", kDeepest, " deep.");
  try {
    Json json = Json::parse(text);
    if (json.is_object()) return json;
    return BadInput(name, " must be a JSON object, in { }.");
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // It begins with "[json.exception.NAME] ".
    return BadInput(name, " is not valid JSON: ", message.substr(message.find(' ') + 1, 300));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& file) {
  TESSERA_ASSIGN_OR_RETURN(const std::string text, ReadFileWhole(file, kMostBytes));
  return ParseJsonObject(text, file.string());
}

}  // namespace tessera
