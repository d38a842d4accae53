#include "trainer/checkpoint/rules.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Texts = std::vector<std::string_view>;

// What each * takes.
std::optional<Texts> Match(std::string_view pattern, std::string_view name) {
  const Texts fixed = absl::StrSplit(pattern, '*');
  if (fixed.size() == 1) return pattern == name ? std::optional(Texts()) : std::nullopt;
  if (!absl::ConsumePrefix(&name, fixed.front()) || !absl::ConsumeSuffix(&name, fixed.back())) {
    return std::nullopt;
  }
  Texts taken;
  for (size_t i = 1; i + 1 < fixed.size(); ++i) {
    const size_t place = name.find(fixed[i]);
    if (place == std::string_view::npos) return std::nullopt;
    taken.push_back(name.substr(0, place));
    name.remove_prefix(place + fixed[i].size());
  }
  taken.push_back(name);
  return taken;
}

auto FirstMatch(const TensorRules& rules, const std::string& name) {
  return std::ranges::find_if(rules,
                              [&](const TensorRule& rule) { return Matches(rule.pattern, name); });
}

}  // namespace

bool Matches(const std::string& pattern, const std::string& name) {
  return Match(pattern, name).has_value();
}

Ruling Apply(const TensorRules& rules, const std::string& name) {
  const auto rule = FirstMatch(rules, name);
  if (rule == rules.end()) return {name};
  Ruling ruling{rule->rename.empty() ? name : "", rule->skip, rule->cast};
  const Texts taken = Match(rule->pattern, name).value();
  for (size_t star = 0; const char letter : rule->rename) {
    ruling.name +=
        letter == '*' && star < taken.size() ? taken[star++] : std::string_view(&letter, 1);
  }
  return ruling;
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
