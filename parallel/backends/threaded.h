// Makes a Backend of a Transport, whose calls block, by giving it a thread.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "parallel/backend.h"

namespace tessera {

// Moves one rank's data on one group. It gets one call at a time.
class Transport {
 public:
  virtual ~Transport() = default;

  // Returns when the call is done on this rank. Throws if it fails or times out.
  virtual void Execute(const Call& call) = 0;

  // What does the work of Backend::SharedBuffers, if it can. That runs beside Execute, and may
  // outlive the transport.
  using Lender = std::function<std::vector<at::Tensor>(int64_t bytes)>;
  virtual Lender GetLender() const { return nullptr; }
};

// Started calls run on a thread of the backend's own. A blocking call runs on the caller's,
// after those ahead of it. A failure is reported with the names of the group and the call.
std::shared_ptr<Backend> MakeThreadedBackend(std::unique_ptr<Transport> transport,
                                             Membership membership);

}  // namespace tessera
