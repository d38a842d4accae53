#include "parallel/call_history.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_format.h"

namespace tessera {

int64_t CallHistory::Add(std::string description) {
  constexpr size_t kKept = 16;
  constexpr size_t kMostKept = 256;  // Nobody need wait for a call.
  const std::scoped_lock lock(mutex_);
  while (entries_.size() >= kMostKept ||
         (entries_.size() >= kKept && entries_.front().state == State::kDone)) {
    entries_.pop_front();
    ++forgotten_;
  }
  entries_.push_back({std::move(description)});
  return forgotten_ + std::ssize(entries_) - 1;
}

void CallHistory::Set(int64_t call, State state) {
  const std::scoped_lock lock(mutex_);
  if (call >= forgotten_) entries_[call - forgotten_].state = state;
}

std::optional<std::string> CallHistory::Awaited() const {
  const std::scoped_lock lock(mutex_);
  const auto found =
      std::ranges::find(entries_.rbegin(), entries_.rend(), State::kAwaited, &Entry::state);
  return found == entries_.rend() ? std::nullopt : std::optional(found->description);
}

std::string CallHistory::Newest() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() ? "" : entries_.back().description;
}

std::string CallHistory::ToString() const {
  const std::scoped_lock lock(mutex_);
  std::string text;
  for (const auto& [description, state] : entries_) {
    absl::StrAppendFormat(&text, "  %-9s%s\n",
                          std::array{"started", "WAITING", "done"}[static_cast<size_t>(state)],
                          description);
  }
  return text;
}

}  // namespace tessera
