// Reads the environment variables that torchrun, Open MPI and Slurm set for a rank.
#include <c10/util/env.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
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

absl::StatusOr<Rendezvous> Numbered(const char* rank, const char* size, const char* local_rank) {
  Rendezvous place;
  TESSERA_ASSIGN_OR_RETURN(place.world_size, RequiredNumber(size, 1, kMaxWorldSize));
  TESSERA_ASSIGN_OR_RETURN(place.rank, RequiredNumber(rank, 0, place.world_size - 1));
  if (!Variable(local_rank).empty()) {
    TESSERA_ASSIGN_OR_RETURN(place.local_rank, RequiredNumber(local_rank, 0, kMaxWorldSize));
  }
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
  TESSERA_ASSIGN_OR_RETURN(Rendezvous place, Numbered("RANK", "WORLD_SIZE", "LOCAL_RANK"));
  if (get_env("TORCHELASTIC_RUN_ID")) place.launcher = Rendezvous::Launcher::kTorchrun;
  if (place.world_size == 1) return place;
  TESSERA_ASSIGN_OR_RETURN(place.host, Required("MASTER_ADDR"));
  TESSERA_ASSIGN_OR_RETURN(place.port, RequiredNumber("MASTER_PORT", 1, kLastPort));
  place.launcher_serves_store = Variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  place.attempt = Variable("TORCHELASTIC_RUN_ID");
  return place;
}

absl::StatusOr<Rendezvous> FromOpenMpi() {
  TESSERA_ASSIGN_OR_RETURN(
      Rendezvous place,
      Numbered("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"));
  place.launcher = Rendezvous::Launcher::kMpirun;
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
  TESSERA_ASSIGN_OR_RETURN(Rendezvous place,
                           Numbered("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"));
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

// Whether this process was typed into the shell of `srun --pty` or salloc. A step that is started
// from that shell inherits its variables, but not its terminal.
bool IsInSlurmsShell() {
  return get_env("SLURM_PTY_PORT") && Variable("SLURM_TASK_PID") != absl::StrCat(getpid()) &&
         std::ifstream("/dev/tty").is_open();
}

}  // namespace

// The order matters: torchrun may run under mpirun, and either under Slurm. A Slurm batch script
// has SLURM_PROCID too, but belongs to no job step and so is not a rank.
absl::StatusOr<std::optional<Rendezvous>> Rendezvous::FromEnvironment() {
  if (get_env("RANK")) return FromTorchrun();
  if (get_env("OMPI_COMM_WORLD_SIZE")) return FromOpenMpi();
  if (get_env("SLURM_STEP_NUM_TASKS") && !IsInSlurmsShell()) return FromSlurm();
  if (get_env("WORLD_SIZE")) return FromTorchrun();
  return std::nullopt;
}

}  // namespace tessera
