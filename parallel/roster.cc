#include "parallel/roster.h"

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "parallel/backend.h"
#include "parallel/devices.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr const char* kHost = "host";
constexpr const char* kPlace = "place";
constexpr const char* kHostNumbers = "hosts";
constexpr const char* kRefusal = "refusal";

std::string KeyOf(std::string_view stem, int rank) { return absl::StrCat(stem, "/", rank); }

// A launcher usually fills equal hosts one after another, and then one number says it all.
std::string Encode(const std::vector<int>& hosts) {
  const auto each = static_cast<int>(std::ranges::count(hosts, 0));
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] != rank / each) return "0 " + absl::StrJoin(hosts, " ");
  }
  return absl::StrCat(each);
}

std::vector<int> Decode(const std::string& text, int size) {
  std::istringstream words(text);
  int each = 0;
  words >> each;
  std::vector<int> hosts(size);
  for (int rank = 0; rank < size; ++rank) {
    if (each > 0) hosts[rank] = rank / each;
    if (each == 0) words >> hosts[rank];
  }
  return hosts;
}

void WritePlaces(c10d::Store& store, int size, const WorldOptions& options) {
  std::vector<std::string> keys(size);
  for (int rank = 0; rank < size; ++rank) keys[rank] = KeyOf(kHost, rank);
  std::vector<Host> hosts;
  std::vector<int> numbers;
  std::map<std::string, int> known;
  std::map<std::pair<std::string, std::string>, int> on_cores;
  for (const Bytes& value : store.multiGet(keys)) {
    const Host& host = hosts.emplace_back(Host::Parse({value.begin(), value.end()}));
    numbers.push_back(known.emplace(host.id, known.size()).first->second);
    ++on_cores[{host.id, host.core_set}];
  }
  const absl::StatusOr<DevicePlan> plan = PlanDevices(hosts, options);
  store.set(kRefusal, std::string(plan.status().message()));
  store.set(kHostNumbers, Encode(numbers));
  std::vector<Bytes> places;
  for (int rank = 0; rank < size; ++rank) {
    const std::string place = absl::StrCat(on_cores[{hosts[rank].id, hosts[rank].core_set}], " ",
                                           plan.ok() && !plan->gpus.empty() ? plan->gpus[rank] : -1,
                                           " ", plan.ok() && plan->nccl ? 1 : 0);
    keys[rank] = KeyOf(kPlace, rank);
    places.emplace_back(place.begin(), place.end());
  }
  store.multiSet(keys, places);
}

absl::StatusOr<Roster> JoinOrThrow(c10d::Store& store, int rank, int size, const Host& own,
                                   const WorldOptions& options) {
  store.set(KeyOf(kHost, rank), own.ToString());
  std::istringstream place;
  try {
    if (store.add("joined", 1) == size) WritePlaces(store, size, options);
    place.str(store.get_to_str(KeyOf(kPlace, rank)));
  } catch (const c10::DistStoreError&) {
    return NameMissingRanks(store, kHost, size);
  }
  if (const std::string refusal = store.get_to_str(kRefusal); !refusal.empty()) {
    return BadInput(refusal);
  }
  Roster roster{Decode(store.get_to_str(kHostNumbers), size)};
  int gpu = -1;
  place >> roster.ranks_on_own_cores >> gpu >> roster.nccl;
  if (gpu >= 0) roster.gpu = gpu;
  return roster;
}

}  // namespace

absl::StatusOr<Roster> Roster::Join(c10d::Store& store, int rank, int size, const Host& own,
                                    const WorldOptions& options) {
  try {
    return JoinOrThrow(store, rank, size, own, options);
  } catch (const c10::Error& error) {
    return absl::UnavailableError(absl::StrCat(
        "Rank ", rank, " lost the store while ranks joined: ", error.what_without_backtrace()));
  }
}

absl::Status NameMissingRanks(c10d::Store& store, const std::string& stem, int size) {
  const std::string verdict = stem + "/missing";
  if (store.add(stem + "/late", 1) == 1) {
    std::vector<int> missing;
    for (int rank = 0; rank < size; ++rank) {
      if (!store.check({KeyOf(stem, rank)})) missing.push_back(rank);
    }
    store.set(verdict,
              absl::StrCat("Only ", size - missing.size(), " of ", size, " ranks joined within ",
                           std::chrono::duration<double>(store.getTimeout()).count(), " s.",
                           missing.empty() ? " One has ended since, or the last came just too late."
                                           : " Missing: " + DescribeRanks(missing) + "."));
  }
  return absl::DeadlineExceededError(store.get_to_str(verdict));
}

}  // namespace tessera
