#include "base/json.h"

#include <string>
#include <tuple>

#include "absl/strings/match.h"
#include "base/files.h"
#include "parallel/status.h"

namespace tessera {
namespace {

constexpr int kMaxDepth = 64;
constexpr int64_t kMaxBytes = 100'000'000;

// Thrown to stop parsing. The parser handles any depth, but copying or printing a value recurses
// and could overflow the stack.
struct TooDeep : std::exception {};

// A parser callback that only checks the depth. It discards every value, because with a callback
// the time to build an object is quadratic in its size.
bool LimitDepth(int depth, Json::parse_event_t event, const Json& /*parsed*/) {
  const bool opens =
      event == Json::parse_event_t::object_start || event == Json::parse_event_t::array_start;
  if (opens && depth >= kMaxDepth) throw TooDeep();
  return false;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text, std::string_view name) {
  if (absl::StrContains(text, '\0')) {
    return BadInput(name, " is not JSON in UTF-8: it is binary, or UTF-16.");
  }
  try {
    std::ignore = Json::parse(text, LimitDepth);
    Json json = Json::parse(text);
    if (json.is_object()) return json;
    return BadInput(name, " must be a JSON object, in { }.");
  } catch (const TooDeep&) {
    return BadInput(name, " is nested more than ", kMaxDepth, " deep.");
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // It begins with "[json.exception.NAME] ".
    return BadInput(name, " is not valid JSON: ", message.substr(message.find(' ') + 1, 300));
  }
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& file) {
  TESSERA_ASSIGN_OR_RETURN(const std::string text, ReadFileWhole(file, kMaxBytes));
  return ParseJsonObject(text, file.string());
}

}  // namespace tessera
