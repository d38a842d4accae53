#include "parallel/bounds.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tessera {

std::set<int64_t> Divisors(int64_t n) {
  std::set<int64_t> divisors;
  for (int64_t d = 1; d * d <= n; ++d) {
    if (n % d == 0) divisors.insert({d, n / d});
  }
  return divisors;
}

std::string JoinWithOr(const std::vector<std::string>& items) {
  if (items.size() < 2) return absl::StrJoin(items, "");
  return absl::StrCat(absl::StrJoin(items.begin(), items.end() - 1, ", "), " or ", items.back());
}

std::string ListDivisors(int64_t n) {
  std::vector<std::string> divisors;
  for (const int64_t d : Divisors(n)) divisors.push_back(absl::StrCat(d));
  return JoinWithOr(divisors);
}

}  // namespace tessera
