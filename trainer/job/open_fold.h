// The weights of an Evoformer as OpenFold stores them.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "models/evoformer/options.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

// Gives the tensors of a whole model or of a bare stack, with today's names or the older core.*
// ones, the names of ours. It drops the parts of AlphaFold2 that are not the trunk.
absl::Status AdoptOpenFoldNames(StoredTensors& stored);

// Whether a weight is of the input embedding or the heads.
bool IsBesideStack(const std::string& name);

// The sizes as a JSON object, under the names of EvoformerStack's arguments.
std::string OpenFoldConfig(const EvoformerOptions& options);

}  // namespace tessera
