#include "parallel/rendezvous.h"

#include <arpa/inet.h>
#include <c10/util/env.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "parallel/host_list.h"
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

// The rest of this file reads the environment variables that torchrun, Open MPI and Slurm set for a
// rank.
namespace {

using c10::utils::get_env;

constexpr int kMaxWorldSize = 1 << 20;
constexpr int kLastPort = 65535;
constexpr const char* kByHand =
    "A launcher must set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.";

std::string Variable(const char* name) { return get_env(name).value_or(""); }

absl::StatusOr<std::string> Required(const char* name, const char* advice = kByHand) {
  std::string value = Variable(name);
  if (!value.empty()) return value;
  return BadInput("The environment variable ", name, " is not set. ", advice);
}

absl::StatusOr<int> RequiredNumber(const char* name, int least, int most) {
  TESSERA_ASSIGN_OR_RETURN(const std::string text, Required(name));
  if (int value = 0; absl::SimpleAtoi(text, &value) && value >= least && value <= most) {
    return value;
  }
  return BadInput("The environment variable ", name, " is \"", text,
                  "\", but must be a number from ", least, " to ", most, ".");
}

absl::StatusOr<Rendezvous> Numbered(const char* rank, const char* size) {
  Rendezvous place;
  TESSERA_ASSIGN_OR_RETURN(place.world_size, RequiredNumber(size, 1, kMaxWorldSize));
  TESSERA_ASSIGN_OR_RETURN(place.rank, RequiredNumber(rank, 0, place.world_size - 1));
  return place;
}

// Open MPI and Slurm provide no port, so it is derived from a hash of the job's name. A job on one
// host also gets a loopback address of its own, so that in practice no two jobs collide.
absl::StatusOr<Rendezvous> AtOwnPort(Rendezvous place, const std::string& job, bool on_one_host) {
  constexpr int kFirstPort = 20000;
  constexpr int kPorts = 12000;                   // Ephemeral ports begin above this range.
  uint64_t hash = 0xcbf29ce484222325 ^ getuid();  // FNV-1a, which is the same in every process.
  for (const char letter : job) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  place.attempt = job;
  place.port = kFirstPort + static_cast<int>(hash % kPorts);
  hash /= kPorts;
  if (on_one_host) {
    place.host =
        absl::StrFormat("127.%d.%d.%d", 1 + hash % 254, (hash >> 8) % 256, 1 + (hash >> 16) % 254);
  } else if (!Variable("MASTER_ADDR").empty()) {
    place.host = Variable("MASTER_ADDR");
  }
  if (!Variable("MASTER_PORT").empty()) {
    TESSERA_ASSIGN_OR_RETURN(place.port, RequiredNumber("MASTER_PORT", 1, kLastPort));
  }
  return place;
}

absl::StatusOr<Rendezvous> FromTorchrun() {
  TESSERA_ASSIGN_OR_RETURN(Rendezvous place, Numbered("RANK", "WORLD_SIZE"));
  if (place.world_size == 1) return place;
  TESSERA_ASSIGN_OR_RETURN(place.host, Required("MASTER_ADDR"));
  TESSERA_ASSIGN_OR_RETURN(place.port, RequiredNumber("MASTER_PORT", 1, kLastPort));
  place.launcher_serves_store = Variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  place.attempt =
      absl::StrCat(Variable("TORCHELASTIC_RUN_ID"), "/", Variable("TORCHELASTIC_RESTART_COUNT"));
  return place;
}

absl::StatusOr<Rendezvous> FromOpenMpi() {
  TESSERA_ASSIGN_OR_RETURN(Rendezvous place,
                           Numbered("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"));
  const bool on_one_host =
      Variable("OMPI_COMM_WORLD_LOCAL_SIZE") == Variable("OMPI_COMM_WORLD_SIZE");
  if (!on_one_host) {
    TESSERA_ASSIGN_OR_RETURN(
        place.host,
        Required("MASTER_ADDR", "Across hosts, name that of rank 0: mpirun -x MASTER_ADDR=HOST."));
  }
  return AtOwnPort(place, Variable("PMIX_NAMESPACE") + Variable("OMPI_MCA_ess_base_jobid"),
                   on_one_host);
}

absl::StatusOr<Rendezvous> FromSlurm() {
  TESSERA_ASSIGN_OR_RETURN(Rendezvous place, Numbered("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"));
  const bool on_one_host = Variable("SLURM_STEP_NUM_NODES") == "1";
  if (!on_one_host && Variable("MASTER_ADDR").empty()) {
    const absl::StatusOr<std::string> first = FirstOfHostList(Variable("SLURM_STEP_NODELIST"));
    if (!first.ok()) {
      return BadInput("SLURM_STEP_NODELIST: ", first.status().message(), " Set MASTER_ADDR.");
    }
    place.host = *first;
  }
  return AtOwnPort(place,
                   absl::StrCat(Variable("SLURM_JOB_ID"), ".", Variable("SLURM_STEP_ID"), ".",
                                Variable("SLURM_RESTART_COUNT")),
                   on_one_host);
}

}  // namespace

// The order matters: torchrun may run under mpirun, and either under Slurm. A Slurm batch script
// has SLURM_PROCID too, but belongs to no job step and so is not a rank. Nor is the shell of `srun
// --pty`.
absl::StatusOr<std::optional<Rendezvous>> Rendezvous::FromEnvironment() {
  if (get_env("RANK")) return FromTorchrun();
  if (get_env("OMPI_COMM_WORLD_SIZE")) return FromOpenMpi();
  if (get_env("SLURM_STEP_NUM_TASKS") && !get_env("SLURM_PTY_PORT")) return FromSlurm();
  if (get_env("WORLD_SIZE")) return FromTorchrun();
  return std::nullopt;
}

}  // namespace tessera
