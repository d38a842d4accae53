// Registers Tessera's own models and data sources.
#pragma once

#include "trainer/registry.h"

namespace tessera {

void AddBuiltIns(Registry& registry);

}  // namespace tessera
