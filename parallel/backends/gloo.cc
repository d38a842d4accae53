// The only file that sees ProcessGroupGloo, and with it the stand-ins for Gloo's own headers.
#define USE_C10D_GLOO

#include "parallel/backends/gloo.h"

#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "parallel/backends/c10d.h"

namespace tessera {
namespace {

// libtorch's flight recorder, which is on by default from 2.11, adds an engine to a process-wide
// map at its first call, and takes no lock for it. Our groups have a thread each, so that call is
// made here.
c10::intrusive_ptr<c10d::Work> StartFirstCall(c10d::Backend& engine) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return engine.barrier();
}

}  // namespace

std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const Membership& membership, bool one_host) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = one_host ? Gloo::Options::create(membership.timeout)
                                : Gloo::Options::create_default(membership.timeout);
  if (one_host) options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  options->threads = 1;  // It gets one call at a time.
  const c10::intrusive_ptr<c10d::Backend> engine =
      c10::make_intrusive<Gloo>(store, membership.index, membership.size(), options);
  StartFirstCall(*engine)->wait();
  return MakeC10dTransport(engine);
}

}  // namespace tessera
