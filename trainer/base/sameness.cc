#include "trainer/base/sameness.h"

#include "absl/strings/escaping.h"
#include "parallel/status.h"
#include "trainer/base/agree.h"
#include "trainer/base/json.h"

namespace tessera {

absl::Status CheckSameOnAll(const Group& everyone,
                            const std::map<std::string, std::string>& facts) {
  Json own = Json::object();
  for (const auto& [name, value] : facts) {
    own[name] = absl::CEscape(value);  // It need not be UTF-8.
  }
  const Json first = Json::parse(BroadcastText(everyone, own.dump(), 0));
  Json both = first;
  both.update(own);
  for (const auto& [name, unused] : both.items()) {
    const std::string here = own.value(name, "not set");
    const std::string there = first.value(name, "not set");
    if (here == there) continue;
    return Agree(everyone, BadInput("The ranks differ: ", name, " is ", there, " on rank 0, but ",
                                    here, " on another."));
  }
  return Agree(everyone, absl::OkStatus());
}

}  // namespace tessera
