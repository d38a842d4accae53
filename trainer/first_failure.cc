#include "trainer/first_failure.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <exception>
#include <future>
#include <thread>
#include <utility>

namespace tessera {
namespace {

using namespace std::chrono_literals;

// How shared memory and Gloo say that a peer has gone.
bool IsEcho(std::string_view failure) {
  return std::ranges::any_of(
      std::array{"has left the group", "closed by peer", "reset by peer", "Broken pipe"},
      [&](const char* words) { return absl::StrContains(failure, words); });
}

}  // namespace

bool IsFirstFailure(const c10::intrusive_ptr<c10d::Store>& store, std::string_view failure) {
  if (IsEcho(failure)) std::this_thread::sleep_for(500ms);  // The peer may be about to say more.
  std::packaged_task<bool()> claim([store] {
    try {
      return store->add("failures", 1) == 1;
    } catch (const std::exception&) {
      return true;
    }
  });
  std::future<bool> answer = claim.get_future();
  std::thread(std::move(claim))
      .detach();  // Across a broken network it would take the whole timeout.
  if (answer.wait_for(2s) != std::future_status::ready || answer.get()) return true;
  std::this_thread::sleep_for(300ms);  // A launcher stops all ranks as soon as one has ended.
  return false;
}

}  // namespace tessera
