#include "parallel/host_list.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "parallel/status.h"

namespace tessera {
namespace {

bool IsNumber(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

// Returns the first number of a list such as "01-04,7", with its leading zeros, or nullopt if the
// list is malformed.
std::optional<std::string_view> FirstOfRanges(std::string_view ranges) {
  for (const std::string_view range : absl::StrSplit(ranges, ',')) {
    const std::vector<std::string_view> ends = absl::StrSplit(range, absl::MaxSplits('-', 1));
    if (!IsNumber(ends.front()) || !IsNumber(ends.back())) return std::nullopt;
  }
  return ranges.substr(0, ranges.find_first_of(",-"));
}

// Consumes one entry from the front of `rest`, up to its comma, and returns the entry's first host.
std::optional<std::string> TakeEntry(std::string_view& rest) {
  std::string host;
  while (!rest.empty() && rest[0] != ',') {
    if (rest[0] == '[') {
      const size_t end = rest.find(']');
      const auto first =
          end == std::string_view::npos ? std::nullopt : FirstOfRanges(rest.substr(1, end - 1));
      if (!first) return std::nullopt;
      host += *first;
      rest.remove_prefix(end + 1);
    } else if (absl::ascii_isalnum(rest[0]) || absl::StrContains(".-_", rest[0])) {
      host += rest[0];
      rest.remove_prefix(1);
    } else {
      return std::nullopt;
    }
  }
  return host.empty() ? std::nullopt : std::optional(host);
}

}  // namespace

absl::StatusOr<std::string> FirstOfHostList(std::string_view list) {
  std::string_view rest = list;
  std::optional<std::string> first = TakeEntry(rest);
  while (first && absl::ConsumePrefix(&rest, ",")) {
    if (!TakeEntry(rest)) first.reset();
  }
  if (first) return *first;
  return BadInput("\"", list, "\" is no list of hosts, such as n[01-04],m7.");
}

}  // namespace tessera
