// Finds, before the first step, data from which a model could learn nothing.
#pragma once

#include "absl/status/status.h"
#include "models/model.h"
#include "trainer/data/batch_source.h"

namespace tessera {

// It is an error if a source, or a part of a mixture, has no target for any primary term of the
// loss. Either source may be null.
absl::Status CheckTargets(const Model& model, const BatchSource* train,
                          const BatchSource* validation);

}  // namespace tessera
