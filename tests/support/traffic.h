// Which collectives a config makes, in which order.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "parallel/backend.h"
#include "tests/support/jobs.h"

namespace tessera {

struct Event {
  std::string group;
  Call call;
  bool is_wait = false;  // Or else its start.
};
using Events = std::vector<Event>;

// What the first of two ranks does with its device's tensors in one backpropagation. Nothing is
// really sent.
Events RecordStep(const Texts& texts, const std::function<void(const Job&)>& then = nullptr);

// The same for the first of so many ranks, whose calls are carried out.
Events RecordRealStep(int ranks, const Texts& texts);

// The calls on more than a few numbers: G for an all-gather, S for a reduce-scatter, R for an
// all-reduce, A for an all-to-all and X for an exchange. With `waits`, w is the wait for an
// all-gather.
std::string Spell(const Events& events, bool waits = false);

}  // namespace tessera
