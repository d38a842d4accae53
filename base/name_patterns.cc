#include "base/name_patterns.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "parallel/status.h"

namespace tessera {

using Names = std::vector<std::string>;
using Parts = std::vector<std::string_view>;

namespace {

Names Matching(const std::string& pattern, Names names) {
  std::erase_if(names, [&](const std::string& name) {
    return !Matches(pattern, name) && !Matches(pattern + ".*", name);
  });
  return names;
}

}  // namespace

std::optional<Parts> Match(std::string_view pattern, std::string_view name) {
  const Parts fixed = absl::StrSplit(pattern, '*');
  if (fixed.size() == 1) return pattern == name ? std::optional(Parts()) : std::nullopt;
  if (!absl::ConsumePrefix(&name, fixed.front()) || !absl::ConsumeSuffix(&name, fixed.back())) {
    return std::nullopt;
  }
  Parts taken;
  for (size_t i = 1; i + 1 < fixed.size(); ++i) {
    const size_t place = name.find(fixed[i]);
    if (place == std::string_view::npos) return std::nullopt;
    taken.push_back(name.substr(0, place));
    name.remove_prefix(place + fixed[i].size());
  }
  taken.push_back(name);
  return taken;
}

absl::StatusOr<std::set<std::string>> ChooseNames(std::string_view field, const Names& patterns,
                                                  const Names& names, std::string_view what) {
  constexpr int64_t kMaxShown = 12;
  std::set<std::string> chosen;
  for (const std::string& pattern : patterns) {
    const Names found = Matching(pattern, names);
    if (found.empty()) {
      const std::string wider = "*." + pattern;
      return BadInput(field, " has \"", pattern, "\", which matches none of ", what, ": ",
                      absl::StrJoin(names.begin(),
                                    names.begin() + std::min(std::ssize(names), kMaxShown), ", "),
                      std::ssize(names) > kMaxShown ? " and so on." : ".",
                      Matching(wider, names).empty() ? "" : " Did you mean \"" + wider + "\"?");
    }
    chosen.insert(found.begin(), found.end());
  }
  return chosen;
}

}  // namespace tessera
