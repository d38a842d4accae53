// The only file that includes ProcessGroupGloo, and with it the stubs that replace Gloo's own
// headers.
#define USE_C10D_GLOO

#include "parallel/backends/gloo.h"

#include <c10/util/env.h>
#include <netdb.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "absl/cleanup/cleanup.h"
#include "parallel/backends/c10d.h"
#include "parallel/backends/sparse.h"
#include "parallel/timeout.h"

namespace tessera {
namespace {

// libtorch's flight recorder, which is on by default from 2.11, adds an engine to a process-wide
// map at the engine's first call, without a lock. Our groups have a thread each, so the first call
// is made here, under a mutex.
c10::intrusive_ptr<c10d::Work> StartFirstCall(c10d::Backend& engine) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return engine.barrier();
}

// Returns the local address from which this host reaches the store, or nullopt if that is unknown
// or a loopback address. By default Gloo resolves the host's name, which often maps to the loopback
// or to another network.
std::optional<std::string> AddressTowards(const c10::intrusive_ptr<c10d::Store>& store) {
  auto* const prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const auto* const tcp = dynamic_cast<c10d::TCPStore*>(
      prefixed ? prefixed->getUnderlyingNonPrefixStore().get() : store.get());
  const addrinfo wanted{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (tcp == nullptr || getaddrinfo(tcp->getHost().c_str(), std::to_string(tcp->getPort()).c_str(),
                                    &wanted, &found) != 0) {
    return std::nullopt;
  }
  const int fd = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  sockaddr_storage own{};
  auto* const generic = reinterpret_cast<sockaddr*>(&own);
  socklen_t length = sizeof own;
  std::array<char, NI_MAXHOST> text{};
  // Connecting such a socket only chooses a route, and sends nothing.
  const bool is_known =
      fd >= 0 && connect(fd, found->ai_addr, found->ai_addrlen) == 0 &&
      getsockname(fd, generic, &length) == 0 &&
      getnameinfo(generic, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  freeaddrinfo(found);
  if (fd >= 0) close(fd);
  const std::string address = text.data();
  return is_known && !address.starts_with("127.") && address != "::1" ? std::optional(address)
                                                                      : std::nullopt;
}

// Gloo writes to its sockets without MSG_NOSIGNAL, so a rank whose peer has just died would be
// killed silently, rather than throw. Unlike SIG_IGN, a handler is not passed on to other programs.
void SurviveSigpipe() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

// Creates Gloo's options and its network device. The device's thread spins while a sender holds a
// connection's lock. If that thread woke on the sender's core and preempted the sender, both would
// wait out a time slice. So the thread is created under SCHED_BATCH, which it inherits and under
// which a waking thread does not preempt.
c10::intrusive_ptr<c10d::ProcessGroupGloo::Options> OptionsWithDevice(
    const std::optional<std::string>& address, std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  SurviveSigpipe();
  const sched_param no_priority{};
  const bool is_changed =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &no_priority) == 0;
  const absl::Cleanup restore = [&] {
    if (is_changed) sched_setscheduler(0, SCHED_OTHER, &no_priority);
  };
  if (!address) return Gloo::Options::create_default(timeout);
  auto options = Gloo::Options::create(timeout);
  options->devices.push_back(Gloo::createDeviceForHostname(*address));
  return options;
}

std::optional<std::string> AddressFor(const c10::intrusive_ptr<c10d::Store>& store, bool one_host) {
  if (one_host) return "127.0.0.1";
  return c10::utils::has_env("GLOO_SOCKET_IFNAME") ? std::nullopt : AddressTowards(store);
}

c10::intrusive_ptr<c10d::ProcessGroupGloo::Options> OptionsFor(
    const c10::intrusive_ptr<c10d::Store>& store, GlooDevice device,
    std::chrono::milliseconds timeout) {
  using Options = c10d::ProcessGroupGloo::Options;
  const std::optional<std::string> address = AddressFor(store, device.one_host);
  if (!device.is_shared) return OptionsWithDevice(address, timeout);
  static std::mutex mutex;
  static auto& shared = *new std::map<std::optional<std::string>, c10::intrusive_ptr<Options>>;
  const std::scoped_lock lock(mutex);
  if (!shared.contains(address)) shared[address] = OptionsWithDevice(address, timeout);
  auto options = Options::create(timeout);
  options->devices = shared[address]->devices;
  return options;
}

c10::intrusive_ptr<c10d::Backend> ConnectEngine(
    const c10::intrusive_ptr<c10d::Store>& store, const std::string& group, int rank, int size,
    const c10::intrusive_ptr<c10d::ProcessGroupGloo::Options>& options) {
  // Gloo would wait five times the timeout for a peer that published its address but never
  // connected.
  auto connected = RunWithTimeout(options->timeout + std::chrono::seconds(3), [=] {
    return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
  });
  TORCH_CHECK(connected.valid(), "Group \"", group, "\" timed out while it connected.");
  return connected.get();
}

}  // namespace

std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const Membership& membership, GlooDevice device) {
  const auto options = OptionsFor(store, device, membership.timeout);
  options->threads = 1;  // It gets one call at a time.
  const c10::intrusive_ptr<c10d::Backend> engine =
      ConnectEngine(store, membership.name, membership.index, membership.size(), options);
  StartFirstCall(*engine)->wait();
  return MakeC10dTransport(engine);
}

std::unique_ptr<Transport> ConnectGlooSparsely(const c10::intrusive_ptr<c10d::Store>& store,
                                               const Membership& membership, GlooDevice device) {
  const auto pair = [store, one_host = device.one_host, name = membership.name,
                     self = membership.index, timeout = membership.timeout](int peer) {
    const std::string key = c10::str("pair/", std::min(self, peer), "-", std::max(self, peer));
    const auto options = OptionsFor(store, {one_host, /*is_shared=*/true}, timeout);
    options->threads = 0;  // Sending and receiving need no worker.
    return ConnectEngine(c10::make_intrusive<c10d::PrefixStore>(key, store), name,
                         self < peer ? 0 : 1, 2, options);
  };
  return MakeSparseTransport(membership,
                             {pair, [=] { return ConnectGloo(store, membership, device); }});
}

}  // namespace tessera
