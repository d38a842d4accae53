// The names that OpenFold's checkpoints have had for their tensors.
#pragma once

#include "absl/status/status.h"
#include "trainer/checkpoint/rules.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

// Gives the tensors the names that OpenFold's whole model has now, and then applies `more`.
absl::Status AdoptOpenFoldNames(StoredTensors& stored, const TensorRules& more = {});

}  // namespace tessera
