// References to the config, registry, ranks and console, which the parts of a run share on one
// rank.
#pragma once

#include "parallel/world.h"
#include "trainer/config/merged_config.h"
#include "trainer/registry.h"
#include "trainer/report/console.h"

namespace tessera {

struct RunContext {
  const MergedConfig& config;
  const Registry& registry;
  World& world;
  Console& console;
};

}  // namespace tessera
