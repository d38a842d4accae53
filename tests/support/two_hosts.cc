#include "tests/support/two_hosts.h"

#include <chrono>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tessera {
namespace {

constexpr const char* kPath = "PATH=/usr/sbin:/usr/bin:/sbin:/bin";

}  // namespace

std::unique_ptr<TwoHosts> TwoHosts::Create() {
  auto hosts = std::make_unique<TwoHosts>();
  for (const int host : {0, 1}) {
    const std::vector<std::string> command =
        host == 0 ? std::vector<std::string>{"/usr/bin/env", kPath,   "unshare", "--map-root-user",
                                             "--net",        "sleep", "3600"}
                  : hosts->On(0, {"unshare", "--net", "sleep", "3600"});
    const Process& holder = *hosts->holders_.emplace_back(std::make_unique<Process>(command, "/"));
    while (ReadText(absl::StrCat("/proc/", holder.pid(), "/comm")) != "sleep\n") {
      if (holder.HasEnded()) return nullptr;
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  const auto connect = [&](int host) {
    return hosts->Run(host,
                      absl::StrCat("ip address add 10.0.0.", host + 1,
                                   "/24 dev cable && ip link set cable up && ip link set lo up"));
  };
  const bool is_built =
      hosts->Run(0, absl::StrCat("ip link add cable type veth peer name cable netns ",
                                 hosts->holders_[1]->pid())) &&
      connect(0) && connect(1);
  return is_built ? std::move(hosts) : nullptr;
}

std::vector<std::string> TwoHosts::On(int host, std::vector<std::string> command) const {
  command.insert(command.begin(), {"/usr/bin/env", kPath, "nsenter",
                                   absl::StrCat("--target=", holders_.at(host)->pid()), "--user",
                                   "--net", "--preserve-credentials"});
  return command;
}

// Each host sends its frames to an address that nobody has.
bool TwoHosts::SetCable(bool is_whole) const {
  const auto set = [&](int host) {
    return Run(host,
               absl::StrCat("ip neighbour ", is_whole ? "delete" : "replace", " 10.0.0.", 2 - host,
                            " dev cable", is_whole ? "" : " lladdr 02:00:00:00:00:01"));
  };
  return set(0) && set(1);
}

bool TwoHosts::Run(int host, const std::string& script) const {
  return Process(On(host, {"sh", "-c", script}), "/").Wait().status == 0;
}

}  // namespace tessera
