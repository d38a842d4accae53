// libtorch's TCPStore, with a deadline on every call.
//
// A plain TCPStore times out only while the server has yet to accept the connection, or reports
// that a key is missing. If the server is stopped or cut off, a plain TCPStore waits for ever.
//
// A wait for keys polls, ever more slowly. It thus never occupies the connection, and all threads
// of a rank can share one.
#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace tessera {

// Opens the store, and raises the process's limit on open files, as a server has a socket for each
// rank. If the server has not answered soon after the timeout, OpenStore or the store's
// method throws c10::DistNetworkError. All later calls on that store then throw at once.
c10::intrusive_ptr<c10d::Store> OpenStore(const std::string& host,
                                          const c10d::TCPStoreOptions& options);

}  // namespace tessera
