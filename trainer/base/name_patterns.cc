#include "trainer/name_patterns.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "parallel/status.h"
#include "trainer/checkpoint/rules.h"

namespace tessera {

using Names = std::vector<std::string>;

namespace {

Names Matching(const std::string& pattern, Names names) {
  std::erase_if(names, [&](const std::string& name) {
    return !Matches(pattern, name) && !Matches(pattern + ".*", name);
  });
  return names;
}

}  // namespace

absl::StatusOr<std::set<std::string>> ChooseNames(std::string_view field, const Names& patterns,
                                                  const Names& names, std::string_view what) {
  constexpr int64_t kMostShown = 12;
  std::set<std::string> chosen;
  for (const std::string& pattern : patterns) {
    const Names found = Matching(pattern, names);
    if (found.empty()) {
      const std::string wider = "*." + pattern;
      return BadInput(field, " has \"", pattern, "\", which matches none of ", what, ": ",
                      absl::StrJoin(names.begin(),
                                    names.begin() + std::min(std::ssize(names), kMostShown), ", "),
                      std::ssize(names) > kMostShown ? " and so on." : ".",
                      Matching(wider, names).empty() ? "" : " Did you mean \"" + wider + "\"?");
    }
    chosen.insert(found.begin(), found.end());
  }
  return chosen;
}

}  // namespace tessera
