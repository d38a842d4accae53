#include "parallel/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <sstream>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "parallel/range.h"

namespace tessera {
namespace {

std::string FirstWord(const char* path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

std::string LinkTarget(const char* path) {
  std::error_code unreadable;
  return std::filesystem::read_symlink(path, unreadable);
}

}  // namespace

Host Host::OfThisProcess() {
  Host host;
  host.id = absl::StrCat(FirstWord("/proc/sys/kernel/hostname"), ",",
                         FirstWord("/proc/sys/kernel/random/boot_id"), ",", getuid(), ",",
                         LinkTarget("/proc/self/ns/net"), ",", LinkTarget("/proc/self/ns/pid"));
  host.core_set = "cores";
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    host.cores = CPU_COUNT(&allowed);
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &allowed)) absl::StrAppend(&host.core_set, ",", core);
    }
  } else {
    host.cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  }
  // "max" in place of the quota means that there is none.
  if (int64_t quota = 0, period = 0; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    host.cores = static_cast<int>(std::clamp<int64_t>(CeilDiv(quota, period), 1, host.cores));
  }
  return host;
}

std::string Host::ToString() const {
  std::ostringstream text;
  text << std::quoted(id) << std::quoted(core_set) << cores << ' ' << local_rank << ' '
       << cuda.build_version << ' ' << cuda.driver_version << std::quoted(cuda.error);
  for (const std::string& gpu : cuda.gpus) text << std::quoted(gpu);
  return text.str();
}

Host Host::Parse(const std::string& text) {
  Host host;
  std::istringstream words(text);
  words >> std::quoted(host.id) >> std::quoted(host.core_set) >> host.cores >> host.local_rank >>
      host.cuda.build_version >> host.cuda.driver_version >> std::quoted(host.cuda.error);
  for (std::string gpu; words >> std::quoted(gpu);) host.cuda.gpus.push_back(gpu);
  return host;
}

}  // namespace tessera
