// The degrees that would divide a size, and how an error offers them.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace tessera {

std::set<int64_t> Divisors(int64_t n);

// Such as "1, 2, 3 or 6".
std::string ListDivisors(int64_t n);
std::string JoinWithOr(const std::vector<std::string>& items);

}  // namespace tessera
