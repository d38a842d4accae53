// Converts between the decoder's options and the config.json of a text model of transformers.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "models/llama/options.h"
#include "trainer/families/hugging_face/family.h"

namespace tessera {

struct FamilyModel {
  const Family* family;
  LlamaOptions options;
};

// A key that would change the maths and is not supported is an error that names the key. Errors
// begin with `prefix`.
absl::StatusOr<FamilyModel> ReadConfig(Json json, const std::string& prefix);

struct FamilyConfig {
  const Family* family;
  Json json;
};

// Writes resolved `options` as the first family that can express them, or names an option that the
// nearest one cannot. `original` is the config.json that the model came with, or empty. Its family
// is tried first, and it supplies the keys that do not affect the maths, such as the ids of special
// tokens. `length` is the sequence length of training.
absl::StatusOr<FamilyConfig> WriteConfig(const LlamaOptions& options, const Json& original,
                                         int64_t length);

}  // namespace tessera
