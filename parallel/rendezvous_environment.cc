// What torchrun, Open MPI and Slurm tell a rank about its job.
#include <c10/util/env.h>
#include <unistd.h>

#include <cstdint>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "parallel/host_list.h"
#include "parallel/rendezvous.h"
#include "parallel/status.h"

namespace tessera {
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

// These launchers name no port, so it comes from the job's name. A job on one host also gets an
// address of its own on the loopback, so that in practice no two collide.
absl::StatusOr<Rendezvous> AtOwnPort(Rendezvous place, const std::string& job, bool on_one_host) {
  constexpr int kFirstPort = 20000;
  constexpr int kPorts = 12000;                   // Above them, the kernel hands ports out.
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

// Each of these may run under the next. The script of a Slurm job has SLURM_PROCID too, but no
// step, and the shell of `srun --pty` is no rank either.
absl::StatusOr<std::optional<Rendezvous>> Rendezvous::FromEnvironment() {
  if (get_env("RANK")) return FromTorchrun();
  if (get_env("OMPI_COMM_WORLD_SIZE")) return FromOpenMpi();
  if (get_env("SLURM_STEP_NUM_TASKS") && !get_env("SLURM_PTY_PORT")) return FromSlurm();
  if (get_env("WORLD_SIZE")) return FromTorchrun();
  return std::nullopt;
}

}  // namespace tessera
