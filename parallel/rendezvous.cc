#include "parallel/rendezvous.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "absl/strings/str_cat.h"
#include "parallel/roster.h"
#include "parallel/status.h"
#include "parallel/store.h"
#include "parallel/timeout.h"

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

// Returns a generation of keys that this attempt's ranks share, and no earlier attempt has used.
// torchrun's own count of restarts will not do, as each of its agents counts for itself.
//
// A rank that finds its place in the current generation taken, by its predecessor, opens the next.
// Once all places are taken, each rank confirms that it is there, which a dead one cannot.
absl::StatusOr<std::string> MeetAfresh(c10d::Store& store, int rank, int size) {
  constexpr const char* kCurrent = "generation";
  AwakeTime time;
  for (std::string generation = store.compareSet(kCurrent, "", "0");;
       generation = store.get_to_str(kCurrent)) {
    const std::string stem = "meeting/" + generation;
    if (store.add(absl::StrCat(stem, "/", rank), 1) > 1) {
      store.compareSet(kCurrent, generation, absl::StrCat(std::stoll(generation) + 1));
      continue;
    }
    int rounds = 0;
    for (const char* const round : {"/arrived", "/confirmed"}) {
      int64_t count = store.add(stem + round, 1);
      for (; count < size && store.get_to_str(kCurrent) == generation;
           count = store.add(stem + round, 0)) {
        const AwakeTime::Clock::duration waited = time.Read();
        if (waited > store.getTimeout()) return NameMissingRanks(store, stem, size);
        std::this_thread::sleep_for(std::clamp<AwakeTime::Clock::duration>(
            waited / 4, std::chrono::milliseconds(1), AwakeTime::kReadEvery));
      }
      if (count < size) break;
      ++rounds;
    }
    if (rounds == 2) return generation;
  }
}

}  // namespace

absl::StatusOr<c10::intrusive_ptr<c10d::Store>> Rendezvous::Connect(
    std::chrono::milliseconds timeout) const {
  c10::intrusive_ptr<c10d::Store> store;
  std::string prefix = absl::StrCat("tessera/", attempt);
  try {
    if (serves_store() && AsLoopback(host)) {
      TESSERA_ASSIGN_OR_RETURN(const LoopbackListener listener, Listen(host, port));
      store = StoreAt(host, port, /*serve=*/true, timeout, listener.fd);
    } else {
      store = StoreAt(host, port, serves_store(), timeout);
    }
    if (launcher == Launcher::kTorchrun && launcher_serves_store) {
      c10d::PrefixStore own(prefix, store);
      own.setTimeout(timeout);
      TESSERA_ASSIGN_OR_RETURN(const std::string generation, MeetAfresh(own, rank, world_size));
      absl::StrAppend(&prefix, "/", generation);
      // libtorch sets this key, with no prefix, when NCCL fails. It aborts every job that finds it.
      if (rank == 0) store->deleteKey("exception_dump");
    }
  } catch (const c10::Error& error) {
    return absl::UnavailableError(
        absl::StrCat("Rank ", rank, " could not ", serves_store() ? "serve" : "reach",
                     " the store at ", host, ":", port, ": ", error.what_without_backtrace()));
  }
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

absl::StatusOr<LoopbackListener> LoopbackListener::Open() { return Listen("127.0.0.1", 0); }

c10::intrusive_ptr<c10d::Store> LoopbackListener::Serve(std::chrono::milliseconds timeout) const {
  return StoreAt("127.0.0.1", port, /*serve=*/true, timeout, fd);
}

}  // namespace tessera
