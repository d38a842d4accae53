#include "parallel/rendezvous.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "absl/strings/str_cat.h"
#include "parallel/status.h"
#include "parallel/store.h"

namespace tessera {
namespace {

c10::intrusive_ptr<c10d::Store> StoreAt(const std::string& host, int port, bool serve,
                                        std::chrono::milliseconds timeout,
                                        std::optional<int> listener = std::nullopt) {
  return OpenStore(host, {.port = static_cast<uint16_t>(port),
                          .isServer = serve,
                          .waitWorkers = false,
                          .timeout = timeout,
                          .masterListenFd = listener});
}

// All of 127.0.0.0/8 is this host.
std::optional<in_addr> AsLoopback(const std::string& host) {
  in_addr address{};
  const bool parses =
      inet_pton(AF_INET, host == "localhost" ? "127.0.0.1" : host.c_str(), &address) == 1;
  return parses && ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
             ? std::optional(address)
             : std::nullopt;
}

absl::StatusOr<LoopbackListener> Listen(const std::string& host, int port) {
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = AsLoopback(host).value()};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) == 0 &&
      bind(fd, generic, length) == 0 && listen(fd, SOMAXCONN) == 0 &&
      getsockname(fd, generic, &length) == 0) {
    return LoopbackListener{fd, ntohs(address.sin_port)};
  }
  absl::Status error =
      absl::ErrnoToStatus(errno, absl::StrCat("Cannot listen on port ", port, " of ", host));
  if (fd >= 0) close(fd);
  return error;
}

}  // namespace

absl::StatusOr<c10::intrusive_ptr<c10d::Store>> Rendezvous::Connect(
    std::chrono::milliseconds timeout) const {
  c10::intrusive_ptr<c10d::Store> store;
  try {
    if (serves_store() && AsLoopback(host)) {
      TESSERA_ASSIGN_OR_RETURN(const LoopbackListener listener, Listen(host, port));
      store = StoreAt(host, port, /*serve=*/true, timeout, listener.fd);
    } else {
      store = StoreAt(host, port, serves_store(), timeout);
    }
  } catch (const c10::Error& error) {
    return absl::UnavailableError(
        absl::StrCat("Rank ", rank, " could not ", serves_store() ? "serve" : "reach",
                     " the store at ", host, ":", port, ": ", error.what_without_backtrace()));
  }
  return c10::make_intrusive<c10d::PrefixStore>(absl::StrCat("tessera/", attempt), store);
}

absl::StatusOr<LoopbackListener> LoopbackListener::Open() { return Listen("127.0.0.1", 0); }

c10::intrusive_ptr<c10d::Store> LoopbackListener::Serve(std::chrono::milliseconds timeout) const {
  return StoreAt("127.0.0.1", port, /*serve=*/true, timeout, fd);
}

}  // namespace tessera
