#include "parallel/call_history.h"

#include <array>
#include <iterator>
#include <ranges>
#include <utility>

#include "absl/strings/str_format.h"

namespace tessera {

int64_t CallHistory::Add(std::string description) {
  constexpr size_t kKept = 16;
  constexpr size_t kMaxKept = 256;  // A hard limit, since a call may never be waited for.
  const std::scoped_lock lock(mutex_);
  for (auto old = entries_.begin(); old != entries_.end() && entries_.size() >= kKept;) {
    const State state = old->second.state;
    if (state == State::kStarted && entries_.size() < kMaxKept) break;
    // Keep awaited calls: another thread may wait for one while this thread makes many more.
    old = state == State::kAwaited ? std::next(old) : entries_.erase(old);
  }
  entries_[added_] = {std::move(description)};
  return added_++;
}

void CallHistory::Set(int64_t call, State state) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(call); found != entries_.end()) found->second.state = state;
}

std::optional<std::string> CallHistory::Awaited() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [call, entry] : std::views::reverse(entries_)) {
    if (entry.state == State::kAwaited) return entry.description;
  }
  return std::nullopt;
}

std::string CallHistory::Newest() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() ? "" : entries_.rbegin()->second.description;
}

std::string CallHistory::ToString() const {
  const std::scoped_lock lock(mutex_);
  std::string text;
  for (const auto& [description, state] : std::views::values(entries_)) {
    absl::StrAppendFormat(&text, "  %-9s%s\n",
                          std::array{"started", "WAITING", "done"}[static_cast<size_t>(state)],
                          description);
  }
  return text;
}

}  // namespace tessera
