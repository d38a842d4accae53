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

// A key that would change the maths and is not supported is an error that names the key. Errors
// begin with `file`.
absl::StatusOr<config::Llama> ReadLlamaConfig(const Json& json, const std::string& file);

// `llama` must be resolved. `original` is the config.json that the model came with, or empty. It
// supplies the keys that do not affect the maths, such as the ids of special tokens. `length` is
// the sequence length of training.
absl::StatusOr<Json> WriteLlamaConfig(const LlamaOptions& llama, Json original,
                                      at::ScalarType dtype, int64_t length);

}  // namespace tessera
