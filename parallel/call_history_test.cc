#include "parallel/call_history.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace tessera {
namespace {

using State = CallHistory::State;

TEST(CallHistoryTest, ItStaysShortButKeepsACallThatIsAwaited) {
  CallHistory history;
  const int64_t save = history.Add("save");
  history.Set(save, State::kAwaited);
  history.Add("never awaited");
  for (int i = 0; i < 1000; ++i) history.Set(history.Add(std::to_string(i)), State::kDone);
  EXPECT_EQ(history.Awaited(), "save");
  EXPECT_EQ(history.Newest(), "999");
  EXPECT_EQ(std::ranges::count(history.ToString(), '\n'), 16);
  history.Set(save, State::kDone);
  EXPECT_EQ(history.Awaited(), std::nullopt);
}

}  // namespace
}  // namespace tessera
