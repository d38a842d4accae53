// The only file that sees ProcessGroupGloo, and with it the stand-ins for Gloo's own headers.
#define USE_C10D_GLOO

#include "parallel/backends/gloo.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "parallel/backends/c10d.h"

namespace tessera {

std::unique_ptr<Transport> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                       const Membership& membership, bool one_host) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = one_host ? Gloo::Options::create(membership.timeout)
                                : Gloo::Options::create_default(membership.timeout);
  if (one_host) options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  options->threads = 1;  // It gets one call at a time.
  return MakeC10dTransport(
      c10::make_intrusive<Gloo>(store, membership.index, membership.size(), options));
}

}  // namespace tessera
