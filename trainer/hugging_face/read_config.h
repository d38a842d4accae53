// The Llama that a Hugging Face config.json describes, as transformers reads it.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/base/json.h"

namespace tessera {

// It refuses by name whatever would change the maths and is not supported. Errors begin with
// `file`.
absl::StatusOr<config::Llama> ReadLlamaConfig(const Json& json, const std::string& file);

}  // namespace tessera
