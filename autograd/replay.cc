#include "autograd/replay.h"

#include <utility>

namespace tessera {
namespace {

using Tensors = std::vector<at::Tensor>;

thread_local Replay* current = nullptr;

}  // namespace

Replay::Replay(std::set<Kind> kinds, std::optional<Tensors> recorded)
    : kinds_(std::move(kinds)),
      plays_(recorded.has_value()),
      tape_(std::move(recorded).value_or(Tensors())),
      outer_(std::exchange(current, this)) {}

Replay::~Replay() { current = outer_; }

bool Replay::Keeps(Kind kind) { return current != nullptr && current->kinds_.contains(kind); }

bool Replay::Plays(Kind kind) { return Keeps(kind) && current->plays_; }

at::Tensor Replay::Costly(const std::function<at::Tensor()>& compute, Kind kind) {
  return Costly(1, [&] { return Tensors{compute()}; }, kind)[0];
}

Tensors Replay::Costly(size_t count, const std::function<Tensors()>& compute, Kind kind) {
  if (!Keeps(kind)) return compute();
  Replay& replay = *current;
  if (replay.plays_) {
    TORCH_CHECK(replay.next_ + count <= replay.tape_.size(),
                "A recomputed function does more than it did the first time");
    Tensors results(count);
    for (at::Tensor& result : results) result = replay.tape_[replay.next_++];
    return results;
  }
  Tensors results = compute();
  for (const at::Tensor& result : results) {
    replay.tape_.push_back(result);
    replay.versions_.push_back(result._version());
  }
  return results;
}

const Tensors& Replay::Recorded() const {
  for (size_t i = 0; i < versions_.size(); ++i) {
    TORCH_CHECK(tape_[i]._version() == versions_[i],
                "Selective recomputation keeps the results of matrix products and collectives, so "
                "the function must not change them in place");
  }
  return tape_;
}

}  // namespace tessera
