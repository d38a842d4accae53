// Turns a Transport, whose calls block, into an asynchronous Backend by giving it a worker thread.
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

  // GetLender returns the function that implements Backend::SharedBuffers, or null if the transport
  // has no shared memory. The function may run concurrently with Execute, and may outlive the
  // transport.
  using Lender = std::function<std::vector<at::Tensor>(int64_t bytes)>;
  virtual Lender GetLender() const { return nullptr; }
};

// Backend::Start runs a call on the backend's own thread. Backend::Run runs it on the caller's
// thread, after all earlier calls. A failure is reported with the names of the group and the call.
std::shared_ptr<Backend> MakeThreadedBackend(std::unique_ptr<Transport> transport,
                                             Membership membership);

}  // namespace tessera
