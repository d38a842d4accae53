// Tessera's own models, data sources and optimizers.
#pragma once

#include "trainer/registry.h"

namespace tessera {

// Registers all built-in models, data sources and optimizers.
void AddBuiltIns(Registry& registry);

// Each adds one family of models, with its import and export.
void AddLlama(Registry& registry);
void AddEvoformer(Registry& registry);
void AddAlphaFold(Registry& registry);

}  // namespace tessera
