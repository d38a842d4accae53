#include "parallel/rendezvous.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <c10/util/env.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "parallel/status.h"

namespace tessera {
namespace {

constexpr int kMaxWorldSize = 1 << 20;

absl::StatusOr<std::string> Required(const char* name) {
  std::string value = c10::utils::get_env(name).value_or("");
  if (!value.empty()) return value;
  return BadInput(
      "The environment variable ", name,
      " is not set. A launcher must set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.");
}

absl::StatusOr<int> RequiredNumber(const char* name, int least, int most) {
  TESSERA_ASSIGN_OR_RETURN(const std::string text, Required(name));
  if (int value = 0; absl::SimpleAtoi(text, &value) && value >= least && value <= most) {
    return value;
  }
  return BadInput("The environment variable ", name, " is \"", text,
                  "\", but must be a number from ", least, " to ", most, ".");
}

c10::intrusive_ptr<c10d::Store> OpenStore(const std::string& host, int port, bool serve,
                                          std::chrono::milliseconds timeout,
                                          std::optional<int> listener = std::nullopt) {
  return c10::make_intrusive<c10d::TCPStore>(
      host, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port),
                                  .isServer = serve,
                                  .waitWorkers = false,
                                  .timeout = timeout,
                                  .masterListenFd = listener});
}

}  // namespace

absl::StatusOr<std::optional<Rendezvous>> Rendezvous::FromEnvironment() {
  using c10::utils::get_env;
  if (!get_env("RANK") && !get_env("WORLD_SIZE")) return std::nullopt;
  Rendezvous place;
  TESSERA_ASSIGN_OR_RETURN(place.world_size, RequiredNumber("WORLD_SIZE", 1, kMaxWorldSize));
  TESSERA_ASSIGN_OR_RETURN(place.rank, RequiredNumber("RANK", 0, place.world_size - 1));
  if (place.world_size == 1) return place;
  TESSERA_ASSIGN_OR_RETURN(place.host, Required("MASTER_ADDR"));
  TESSERA_ASSIGN_OR_RETURN(place.port, RequiredNumber("MASTER_PORT", 1, 65535));
  place.launcher_serves_store = get_env("TORCHELASTIC_USE_AGENT_STORE") == "True";
  place.attempt = absl::StrCat(get_env("TORCHELASTIC_RUN_ID").value_or(""), "/",
                               get_env("TORCHELASTIC_RESTART_COUNT").value_or(""));
  return place;
}

absl::StatusOr<c10::intrusive_ptr<c10d::Store>> Rendezvous::Connect(
    std::chrono::milliseconds timeout) const {
  c10::intrusive_ptr<c10d::Store> store;
  try {
    if (serves_store() && (host == "127.0.0.1" || host == "localhost")) {
      TESSERA_ASSIGN_OR_RETURN(const LoopbackListener listener, LoopbackListener::Open(port));
      store = listener.Serve(timeout);
    } else {
      store = OpenStore(host, port, serves_store(), timeout);
    }
  } catch (const c10::Error& error) {
    return absl::UnavailableError(
        absl::StrCat("Rank ", rank, " could not ", serves_store() ? "serve" : "reach",
                     " the store at ", host, ":", port, ": ", error.what_without_backtrace()));
  }
  return c10::make_intrusive<c10d::PrefixStore>(absl::StrCat("tessera/", attempt), store);
}

absl::StatusOr<LoopbackListener> LoopbackListener::Open(int port) {
  sockaddr_in address{.sin_family = AF_INET,
                      .sin_port = htons(port),
                      .sin_addr = {.s_addr = htonl(INADDR_LOOPBACK)}};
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
      absl::ErrnoToStatus(errno, absl::StrCat("Cannot listen on port ", port, " of 127.0.0.1"));
  if (fd >= 0) close(fd);
  return error;
}

c10::intrusive_ptr<c10d::Store> LoopbackListener::Serve(std::chrono::milliseconds timeout) const {
  return OpenStore("127.0.0.1", port, /*serve=*/true, timeout, fd);
}

}  // namespace tessera
