// The config.json with which transformers computes as a Llama of ours does.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "models/llama/options.h"
#include "trainer/base/json.h"

namespace tessera {

// `llama` must be resolved. `original` is the config that the model came with, or empty. It gives
// what is not about the maths, such as the ids of special tokens. `length` is that of the samples
// trained on.
absl::StatusOr<Json> WriteLlamaConfig(const LlamaOptions& llama, Json original,
                                      at::ScalarType dtype, int64_t length);

}  // namespace tessera
