// The weights of an Evoformer as OpenFold stores them.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/base/json.h"
#include "trainer/checkpoint/stored_tensors.h"

namespace tessera {

// Gives the tensors of a whole model or of a bare stack, with today's names or the older core.*
// ones, the names of ours. It drops the parts of AlphaFold2 that are not the trunk.
absl::Status AdoptOpenFoldNames(StoredTensors& stored);

// Whether a weight is of the input embedding or the heads.
bool IsBesideStack(const std::string& name);

// The sizes as a JSON object, under the names of EvoformerStack's arguments.
std::string OpenFoldConfig(const config::Evoformer& evoformer);

// The reverse. Nothing if the object is another model's config. Errors begin with `file`.
absl::StatusOr<std::optional<config::Evoformer>> ReadOpenFoldConfig(const Json& json,
                                                                    const std::string& file);

}  // namespace tessera
