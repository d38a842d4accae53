// Simulates two hosts and a network cable between them, with Linux network namespaces.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/support/process.h"

namespace tessera {

class TwoHosts {
 public:
  static constexpr const char* kFirstAddress = "10.0.0.1";

  // Null without util-linux, iproute2 or the right to make a user namespace.
  static std::unique_ptr<TwoHosts> Create();

  // Wraps `command` so that it runs on host 0 or 1, under the process id of the wrapper.
  std::vector<std::string> On(int host, std::vector<std::string> command) const;

  // While the cable is cut, what is sent is lost without an error.
  bool SetCable(bool is_whole) const;

 private:
  bool Run(int host, const std::string& script) const;

  std::vector<std::unique_ptr<Process>> holders_;  // Each keeps a namespace alive.
};

}  // namespace tessera
