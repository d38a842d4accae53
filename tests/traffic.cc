#include "tests/traffic.h"

#include <ATen/ATen.h>

#include <array>
#include <map>
#include <memory>
#include <utility>

#include "tests/fake_gpu.h"
#include "tests/ranks.h"

namespace tessera {
namespace {

class Recorder final : public Backend {
 public:
  Recorder(const Membership& membership, Events& events)
      : membership_(membership), events_(events) {}

  Waiter Start(Call call) override {
    if (membership_.size() == 1) {
      if (call.input.defined()) call.output.variable_data().copy_(call.input);
      return [] {};
    }
    call.ForEachTensor([](const at::Tensor& x, bool is_output) {
      if (is_output) x.variable_data().zero_();
    });
    events_.push_back({membership_.name, call});
    return [this, call] { events_.push_back({membership_.name, call, /*is_wait=*/true}); };
  }

 private:
  Membership membership_;
  Events& events_;
};

}  // namespace

Events RecordStep(const Texts& texts, const std::function<void(const Job&)>& then) {
  std::array<Events, 2> events;
  const auto connect = [&](const auto&, const Membership& membership, at::Device) {
    return std::make_shared<Recorder>(membership, events.at(membership.ranks[membership.index]));
  };
  const auto step = [&](World& world) {
    Job job = TryJob(world, texts).value();
    events.at(world.rank()).clear();
    ASSERT_TRUE(job.Backpropagate().ok());
    if (then && world.rank() == 0) then(job);
  };
  RunOnRanks(2, kUnchecked, step, /*host_of=*/nullptr, {fake_gpu::Device(), connect});
  return events[0];
}

std::string Spell(const Events& events, bool waits) {
  using Kind = Call::Kind;
  constexpr int64_t kFew = 8;
  const std::map<Kind, std::string> letters = {{Kind::kAllGather, "G"},
                                               {Kind::kReduceScatter, "S"},
                                               {Kind::kAllReduce, "R"},
                                               {Kind::kAllToAll, "A"},
                                               {Kind::kExchange, "X"}};
  std::string text;
  for (const auto& [group, call, is_wait] : events) {
    if (!letters.contains(call.kind) || (call.output.defined() && call.output.numel() <= kFew)) {
      continue;
    }
    if (!is_wait) text += letters.at(call.kind);
    if (is_wait && waits && call.kind == Kind::kAllGather) text += 'w';
  }
  return text;
}

}  // namespace tessera
