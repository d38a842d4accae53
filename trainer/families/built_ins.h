// Tessera's own models, data sources and optimizers.
#pragma once

#include "trainer/registry.h"

namespace tessera {

// Adds them all.
void AddBuiltIns(Registry& registry);

// Each adds one family of models, with its import and export.
void AddLlama(Registry& registry);
void AddEvoformer(Registry& registry);

}  // namespace tessera
