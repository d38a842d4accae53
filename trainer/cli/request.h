// All that is known before any rank starts.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "parallel/world_options.h"
#include "trainer/cli/command_line.h"
#include "trainer/config/merged_config.h"
#include "trainer/registry.h"

namespace tessera {

struct Request {
  // Merges the configs that `line` names, and checks all that needs no rank.
  static absl::StatusOr<Request> Load(CommandLine line, Registry registry);

  // All that decides which collectives a rank makes, and what it computes.
  std::map<std::string, std::string> Facts() const;

  CommandLine line;
  MergedConfig config;
  WorldOptions world;
  Registry registry;
};

}  // namespace tessera
