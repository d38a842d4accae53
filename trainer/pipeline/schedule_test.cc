#include <gmock/gmock.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "trainer/pipeline/schedule.h"

namespace tessera {
namespace {

using testing::HasSubstr;

std::string Spell(const Actions& actions) {
  return absl::StrJoin(actions, " ",
                       [](std::string* out, const Action& action) { *out += action.ToString(); });
}

// Plays it on the least forgiving link: a rank stops at each transfer until its peer is there too.
bool EndsWithBlockingTransfers(const PipelineSchedule& schedule) {
  std::vector<Actions> left = schedule.actions;
  const int ranks = static_cast<int>(left.size());
  for (Actions& actions : left) {
    std::erase_if(actions, [](const Action& action) { return !action.is_transfer(); });
    std::ranges::reverse(actions);
  }
  const auto try_send = [&](Actions& own) {
    if (own.empty()) return false;
    const auto [kind, chunk, micro_batch] = own.back();
    if (kind != Action::kSendOutputs && kind != Action::kSendGradients) return false;
    const Action wanted = kind == Action::kSendOutputs
                              ? Action{Action::kReceiveInputs, chunk + 1, micro_batch}
                              : Action{Action::kReceiveGradients, chunk - 1, micro_batch};
    Actions& peer = left[wanted.chunk % ranks];
    if (peer.empty() || peer.back() != wanted) return false;
    own.pop_back();
    peer.pop_back();
    return true;
  };
  while (std::ranges::any_of(left, try_send)) {
  }
  return std::ranges::all_of(left, &Actions::empty);
}

TEST(ScheduleTest, EachHasItsOrder) {
  EXPECT_EQ(Spell(GPipe({2, 1, 3})[1]), "F1.0 F1.1 F1.2 B1.0 B1.1 B1.2");
  EXPECT_EQ(Spell(OneForwardOneBackward({2, 1, 3})[0]), "F0.0 F0.1 B0.0 F0.2 B0.1 B0.2");
  EXPECT_EQ(Spell(OneForwardOneBackward({2, 2, 2})[1]), "F1.0 F1.1 F3.0 B3.0 F3.1 B3.1 B1.0 B1.1");
  EXPECT_EQ(Spell(PipelineSchedule::Create(OneForwardOneBackward({2, 1, 1}))->actions[1]),
            "RF1.0 F1.0 B1.0 SB1.0");
}

TEST(ScheduleTest, TheBubbleIsThatOfTheLiterature) {
  EXPECT_DOUBLE_EQ(PipelineSchedule::Create(GPipe({4, 1, 8}))->bubble, 3.0 / 11);
  EXPECT_DOUBLE_EQ(PipelineSchedule::Create(OneForwardOneBackward({4, 1, 8}))->bubble, 3.0 / 11);
  EXPECT_NEAR(PipelineSchedule::Create(OneForwardOneBackward({4, 2, 8}))->bubble, 3.0 / 19, 1e-15);
}

TEST(ScheduleTest, WithZeroBubbleARankIdlesOnlyForTheForwardsBeforeItsFirst) {
  EXPECT_EQ(Spell(ZeroBubble({2, 1, 3})[1]), "F1.0 B1.0 F1.1 B1.1 F1.2 B1.2 W1.0 W1.1 W1.2");
  for (const int ranks : {2, 3, 4, 8}) {
    EXPECT_NEAR(PipelineSchedule::Create(ZeroBubble({ranks, 1, 16}))->bubble,
                (ranks - 1.0) / (3 * 16 + ranks - 1), 1e-15);
  }
}

TEST(ScheduleTest, NoShapeDeadlocks) {
  for (int number = 0; number < 7 * 4 * 19; ++number) {
    const PipelineShape shape{2 + number % 7, 1 + number / 7 % 4, 1 + number / 28};
    for (const auto plan : {GPipe, OneForwardOneBackward, ZeroBubble, ForwardOnly}) {
      const absl::StatusOr<PipelineSchedule> schedule = PipelineSchedule::Create(plan(shape));
      ASSERT_TRUE(schedule.ok()) << number << schedule.status();
      EXPECT_EQ(std::ranges::count(schedule->actions[0], Action::kForward, &Action::kind),
                shape.chunks_per_rank * shape.micro_batches);
      EXPECT_TRUE(EndsWithBlockingTransfers(*schedule)) << number;
    }
  }
}

TEST(ScheduleTest, ABadOneIsRefusedBeforeItStarts) {
  const auto error = [](const std::vector<Actions>& work) {
    return std::string(PipelineSchedule::Create(work).status().message());
  };
  std::vector<Actions> work = GPipe({2, 1, 2});
  work[0] = OneForwardOneBackward({1, 1, 2})[0];
  EXPECT_THAT(error(work), HasSubstr("deadlocks: rank 0 would wait for ever to run B0.0"));
  work[0].pop_back();
  EXPECT_THAT(error(work), HasSubstr("lacks B0.1"));
  work[0].push_back(work[0][0]);
  EXPECT_THAT(error(work), HasSubstr("repeats F0.0"));
  std::swap(work[0], work[1]);
  EXPECT_THAT(error(work), HasSubstr("cannot give F1.0 to rank 0"));
}

}  // namespace
}  // namespace tessera
