// Records which collectives a config issues, and in which order.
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
  bool is_wait = false;  // Whether this is the wait for the call, or its start.
};
using Events = std::vector<Event>;

// The collectives on device tensors that the first of two ranks issues in one forward and backward.
// Nothing is really sent.
Events RecordStep(const Texts& texts, const std::function<void(const Job&)>& then = nullptr);

// The same for the first of `ranks` ranks, whose collectives are really carried out.
Events RecordRealStep(int ranks, const Texts& texts);

// Spells the collectives as letters, leaving out those on only a few numbers: G for an all-gather,
// S for a reduce-scatter, R for an all-reduce, A for an all-to-all and X for a point-to-point
// exchange. With `waits`, w is the wait for an all-gather.
std::string Spell(const Events& events, bool waits = false);

}  // namespace tessera
