// The transport over one of libtorch's own communication engines.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/backends/threaded.h"

namespace tessera {

// The engine needs all-reduce, all-to-all, broadcast, send, receive and barrier. Whatever is only
// moved travels as bytes, so every dtype works.
std::unique_ptr<Transport> MakeC10dTransport(c10::intrusive_ptr<c10d::Backend> engine);

}  // namespace tessera
