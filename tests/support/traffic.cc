#include "tests/support/traffic.h"

#include <ATen/ATen.h>

#include <map>
#include <memory>
#include <utility>

#include "parallel/backends/checked.h"
#include "parallel/backends/shared_memory.h"
#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

class Recorder final : public Backend {
 public:
  // With no `real` backend, outputs are zeros.
  Recorder(Membership membership, Events& events, std::shared_ptr<Backend> real)
      : membership_(std::move(membership)), events_(events), real_(std::move(real)) {}

  Waiter Start(Call call) override {
    if (membership_.size() == 1) {
      if (call.input.defined()) call.output.variable_data().copy_(call.input);
      return [] {};
    }
    if (real_) {
      events_.push_back({call.group, call});
      return real_->Start(std::move(call));
    }
    call.ForEachTensor([](const at::Tensor& x, bool is_output) {
      if (is_output) x.variable_data().zero_();
    });
    events_.push_back({call.group, call});
    return [this, call] { events_.push_back({call.group, call, /*is_wait=*/true}); };
  }

 private:
  Membership membership_;
  Events& events_;
  std::shared_ptr<Backend> real_;
};

Events Record(int ranks, bool is_real, const Texts& texts,
              const std::function<void(const Job&)>& then) {
  std::vector<Events> events(ranks);
  const auto connect = [&](const auto& store, const Membership& membership, at::Device) {
    return std::make_shared<Recorder>(
        membership, events.at(membership.ranks[membership.index]),
        is_real ? MakeCheckedBackend(
                      ConnectSharedMemory(*store, membership, /*spin=*/false).value(), membership)
                : nullptr);
  };
  const auto step = [&](World& world) {
    Job job = TryJob(world, texts).value();
    events.at(world.rank()).clear();
    ASSERT_TRUE(job.Backpropagate().ok());
    if (then && world.rank() == 0) then(job);
  };
  RunOnRanks(ranks, kUnchecked, step, /*host_of=*/nullptr, {fake_gpu::Device(), connect});
  return events[0];
}

}  // namespace

Events RecordStep(const Texts& texts, const std::function<void(const Job&)>& then) {
  return Record(2, /*is_real=*/false, texts, then);
}

Events RecordRealStep(int ranks, const Texts& texts) {
  return Record(ranks, /*is_real=*/true, texts, nullptr);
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
