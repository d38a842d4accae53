// What the user has asked for: the command line and the merged config, loaded before any rank
// starts.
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
  // Merges the configs that `line` names, and checks everything that can be checked without ranks.
  static absl::StatusOr<Request> Load(CommandLine line, Registry registry);

  // The settings that all ranks must agree on, as they decide a rank's collectives and results.
  std::map<std::string, std::string> Facts() const;

  CommandLine line;
  MergedConfig config;
  WorldOptions world;
  Registry registry;
};

}  // namespace tessera
