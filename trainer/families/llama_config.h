// Converts between a Llama and the config.json of Hugging Face's transformers.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "configs/config.pb.h"
#include "models/llama/options.h"

namespace tessera {

// It refuses by name whatever would change the maths and is not supported. Errors begin with
// `file`.
absl::StatusOr<config::Llama> ReadLlamaConfig(const Json& json, const std::string& file);

// `llama` must be resolved. `original` is the config that the model came with, or empty. It gives
// what is not about the maths, such as the ids of special tokens. `length` is that of the samples
// trained on.
absl::StatusOr<Json> WriteLlamaConfig(const LlamaOptions& llama, Json original,
                                      at::ScalarType dtype, int64_t length);

}  // namespace tessera
