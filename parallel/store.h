// libtorch's TCPStore, with a deadline on every call.
//
// By itself it times out only while the server has yet to accept, or says that a key is missing. If
// the server is stopped or cut off, it waits for ever.
#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace tessera {

// If no answer comes soon after the timeout, this or a later call throws c10::DistNetworkError, and
// all after that do so at once.
c10::intrusive_ptr<c10d::Store> OpenStore(const std::string& host,
                                          const c10d::TCPStoreOptions& options);

}  // namespace tessera
