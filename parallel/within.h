// A deadline for a call that has none of its own.
#pragma once

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <utility>

#include "parallel/awake_time.h"

namespace tessera {

// Makes the call on a thread, and gives its result or its exception. If it takes longer, the future
// is not valid and the thread goes on, so the call must own all that it uses.
template <typename Call>
auto Within(std::chrono::milliseconds patience, Call call) -> std::future<decltype(call())> {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  AwakeTime waited;
  for (AwakeTime::Clock::duration left = patience; left.count() > 0;
       left = patience - waited.Read()) {
    if (result.wait_for(std::min<AwakeTime::Clock::duration>(left, AwakeTime::kReadEvery)) ==
        std::future_status::ready) {
      thread.join();
      return result;
    }
  }
  thread.detach();
  return {};
}

}  // namespace tessera
