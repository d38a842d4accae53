// A backend for tests and debugging. It turns mistakes that are silent races on a GPU into certain
// failures on a CPU:
//
// - What a call writes is poison (NaN, or -1) until Wait, so a missed wait shows in the results.
// - Wait throws if one of the call's tensors was changed or freed since the call was started.
// - The ranks compare each collective before it runs, and an error shows both calls.
#pragma once

#include <memory>

#include "parallel/backend.h"
#include "parallel/backends/threaded.h"

namespace tessera {

// `transport` moves the data, and sees only private copies of it.
std::shared_ptr<Backend> MakeCheckedBackend(std::unique_ptr<Transport> transport,
                                            const Membership& membership);

}  // namespace tessera
