#include "trainer/cli/failure_watch.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <initializer_list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/format.h"
#include "parallel/backend.h"
#include "parallel/timeout.h"

namespace tessera {
namespace {

constexpr const char* kWaiting = "waiting in ";
constexpr int kMaxLines = 12;

using namespace std::chrono_literals;

// Keys of the store.
constexpr const char* kFailures = "failure/count";
constexpr const char* kAlarm = "failure/status";
constexpr const char* kPrinted = "failure/printed";
constexpr const char* kAnswers = "failure/answers";  // Each is a rank, a space, a text and a NUL.
constexpr const char* kAnswered = "failure/answered";

constexpr auto kStorePatience = 2s;
constexpr auto kAnswerPatience = 1500ms;
constexpr auto kPrintPatience = 10s;

// How often a rank looks for the alarm. All ranks together ask under 20,000 times a second.
std::chrono::milliseconds WatchPeriod(int ranks) { return 50ms + ranks * 1ms / 20; }

// A launcher ends all its ranks when one ends, and with rank 0 the store may go.
void LetOthersSeeAlarm(const Rendezvous& place) {
  if (!place.launcher_serves_store) std::this_thread::sleep_for(3 * WatchPeriod(place.world_size));
}

bool Mentions(std::string_view failure, std::initializer_list<const char*> phrases) {
  return std::ranges::any_of(
      phrases, [&](const char* phrase) { return absl::StrContainsIgnoreCase(failure, phrase); });
}

// Whether a failure only echoes another rank's. These are the phrases with which shared memory,
// Gloo and the store report that a peer has gone.
bool IsEcho(std::string_view failure) {
  return Mentions(failure, {"has left the group", "closed by peer", "reset by peer", "Broken pipe",
                            "Connection refused", "Failed to recv"});
}

bool IsTimeout(std::string_view failure) { return Mentions(failure, {"timed out", "timeout"}); }

// Returns the result of `ask`, or nullopt if it throws or takes longer than `patience`. A call to a
// store that is stopped or cut off would otherwise block for the job's whole timeout.
template <typename Ask>
auto AskStore(std::chrono::milliseconds patience, Ask ask) -> std::optional<decltype(ask())> {
  auto answer = RunWithTimeout(patience, std::move(ask));
  if (!answer.valid()) return std::nullopt;
  try {
    return answer.get();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

// Whether the keys came in time. It throws if the store has gone.
bool Await(c10d::Store& store, const std::vector<std::string>& keys,
           std::chrono::milliseconds patience) {
  try {
    store.wait(keys, patience);
    return true;
  } catch (const c10::DistStoreError&) {
    return false;
  }
}

std::vector<std::string> CollectAnswers(c10d::Store& store, int ranks) {
  const auto deadline = std::chrono::steady_clock::now() + kAnswerPatience + 4 * WatchPeriod(ranks);
  int64_t count = 0;
  while ((count = store.add(kAnswered, 0)) < ranks && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(20ms);
  }
  std::vector<std::string> answers(ranks);
  const std::string all = count > 0 ? store.get_to_str(kAnswers) : "";
  for (const std::string_view entry : absl::StrSplit(all, '\0', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> words =
        absl::StrSplit(entry, absl::MaxSplits(' ', 1));
    answers.at(std::stoi(words.first)) = words.second;
  }
  return answers;
}

[[noreturn]] void End(int status) {
  std::fflush(stdout);
  _exit(status);
}

}  // namespace

std::string AnswerToRollCall(const CallHistory* history) {
  if (history == nullptr) return "still joining the job";
  if (const std::optional<std::string> call = history->Awaited()) return kWaiting + *call;
  const std::string newest = history->Newest();
  return newest.empty() ? "not yet at the first collective"
                        : "never arrived, and busy since " + newest;
}

std::string DescribeRollCall(const std::vector<std::string>& answers) {
  std::map<std::pair<bool, std::string>, std::vector<int>> ranks_by_answer;
  for (int rank = 0; const std::string& answer : answers) {
    ranks_by_answer[{answer.starts_with(kWaiting), answer}].push_back(rank++);
  }
  std::string text;
  for (int lines = 0; const auto& [key, ranks] : ranks_by_answer) {
    if (lines++ == kMaxLines) return text + "  And others.\n";
    absl::StrAppend(&text, ranks.size() == 1 ? "  Rank " : "  Ranks ", DescribeRanks(ranks), ": ",
                    key.second.empty() ? "no answer, so ended, stopped or cut off" : key.second,
                    ".\n");
  }
  return text;
}

struct FailureWatch::Shared {
  void Watch(c10d::Store& store, const Rendezvous& place) {
    std::optional<int> status;
    try {
      while (!HasFailed(store)) std::this_thread::sleep_for(WatchPeriod(place.world_size));
      alarmed = true;
      status = 1;
      status = std::stoi(store.get_to_str(kAlarm));
      const std::string answer = absl::StrCat(place.rank, " ", Answer()) + '\0';
      store.append(kAnswers, {answer.begin(), answer.end()});
      store.add(kAnswered, 1);
      Await(store, {kPrinted}, kPrintPatience);
    } catch (const std::exception&) {
      // The store also goes away after a successful job. After a failed one, the rank's next
      // collective fails by itself.
      if (!status) return;
    }
    if (is_first) return;
    LetOthersSeeAlarm(place);
    _exit(*status);
  }

  std::string Answer() {
    const std::scoped_lock lock(mutex);
    return AnswerToRollCall(history.get());
  }

  std::mutex mutex;
  std::shared_ptr<const CallHistory> history;
  std::atomic<bool> alarmed = false;
  std::atomic<bool> is_first = false;
};

FailureWatch::FailureWatch(Rendezvous place, std::atomic_flag& has_reported)
    : place_(std::move(place)), has_reported_(has_reported), shared_(std::make_shared<Shared>()) {}

void FailureWatch::Start(const c10::intrusive_ptr<c10d::Store>& store) {
  store_ = server_ = store;
  std::thread([shared = shared_, store, place = place_] { shared->Watch(*store, place); }).detach();
}

void FailureWatch::Follow(std::shared_ptr<const CallHistory> history) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->history = std::move(history);
}

void FailureWatch::Fail(const std::string& failure, int status) {
  std::string report = absl::StrCat(failure, "\n");
  if (store_) {
    if (IsEcho(failure)) std::this_thread::sleep_for(500ms);  // The peer may be about to say more.
    const std::optional<int64_t> place =
        AskStore(kStorePatience, [store = store_] { return store->add(kFailures, 1); });
    if (place ? *place > 1 : shared_->alarmed.load()) {
      std::this_thread::sleep_for(kPrintPatience);  // The watching thread ends the process sooner.
      End(status);
    }
    shared_->is_first = true;
    const int asked = IsEcho(failure) || IsTimeout(failure) ? place_.world_size : 0;
    const auto raise_alarm = [store = store_, status, asked] {
      store->set(kAlarm, absl::StrCat(status));
      return asked > 0 ? DescribeRollCall(CollectAnswers(*store, asked)) : "";
    };
    const std::optional<std::string> roll =
        place ? AskStore(kAnswerPatience + kStorePatience + 8 * WatchPeriod(asked), raise_alarm)
              : std::nullopt;
    report += roll.value_or(
        absl::StrCat("  The store at ", place_.host, ":", place_.port,
                     " does not answer: ", place_.launcher_serves_store ? "the launcher" : "rank 0",
                     " has ended, is stopped or is cut off.\n"));
    if (!roll) store_.reset();
  }
  if (has_reported_.test_and_set()) {
    std::this_thread::sleep_for(300ms);  // A launcher stops all ranks as soon as one has ended.
  } else {
    absl::FPrintF(stderr, "%s", PrintableLines(report));
  }
  if (store_) {
    AskStore(kStorePatience, [store = store_] { return store->add(kPrinted, 1); });
    LetOthersSeeAlarm(place_);
  }
  End(status);
}

bool FailureWatch::HasFailed(c10d::Store& store) { return store.check({kAlarm}); }

void FailureWatch::Abandon(c10d::Store& store, int status) {
  if (store.add(kFailures, 1) > 1) return;
  store.set(kAlarm, absl::StrCat(status));
  store.add(kPrinted, 1);
}

}  // namespace tessera
