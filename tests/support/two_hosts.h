// Two hosts and a cable between them, made of network namespaces.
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

  // The same command, on host 0 or 1. Its process keeps its id.
  std::vector<std::string> On(int host, std::vector<std::string> command) const;

  // While the cable is cut, what is sent is lost without an error.
  bool SetCable(bool is_whole) const;

 private:
  bool Run(int host, const std::string& script) const;

  std::vector<std::unique_ptr<Process>> holders_;  // Each keeps a namespace alive.
};

}  // namespace tessera
