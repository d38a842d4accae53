#include "trainer/checkpoint/rules.h"

#include <algorithm>
#include <string_view>

#include "base/name_patterns.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Texts = std::vector<std::string_view>;

auto FirstMatch(const TensorRules& rules, const std::string& name) {
  return std::ranges::find_if(rules,
                              [&](const TensorRule& rule) { return Matches(rule.pattern, name); });
}

}  // namespace

RuleMatch Apply(const TensorRules& rules, const std::string& name) {
  const auto rule = FirstMatch(rules, name);
  if (rule == rules.end()) return {name};
  RuleMatch match{rule->rename.empty() ? name : "", rule->skip, rule->cast};
  const Texts taken = Match(rule->pattern, name).value();
  for (size_t star = 0; const char letter : rule->rename) {
    match.name +=
        letter == '*' && star < taken.size() ? taken[star++] : std::string_view(&letter, 1);
  }
  return match;
}

absl::Status CheckRules(const TensorRules& rules, const std::set<std::string>& names) {
  std::vector<bool> used(rules.size() + 1);
  for (const std::string& name : names) used[FirstMatch(rules, name) - rules.begin()] = true;
  for (size_t i = 0; i < rules.size(); ++i) {
    const TensorRule& rule = rules[i];
    const auto error = [&](const auto&... what) {
      return BadInput("The rule for \"", rule.pattern, "\" ", what...);
    };
    if (rule.skip == (!rule.rename.empty() || rule.cast)) {
      return error("must either skip, or rename or cast.");
    }
    if (std::ranges::count(rule.rename, '*') > std::ranges::count(rule.pattern, '*')) {
      return error("has more * in its new name than in its pattern.");
    }
    if (rule.cast && !at::isFloatingType(*rule.cast)) {
      return error("must cast to a floating-point type.");
    }
    if (!used[i]) {
      return error("applies to no tensor.",
                   names.empty() ? "" : " One of them is " + *names.begin() + ".");
    }
  }
  return absl::OkStatus();
}

}  // namespace tessera
