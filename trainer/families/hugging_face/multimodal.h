// Folders whose model wraps a text model, beside a vision tower. Tessera trains the text model, and
// an export has the other tensors as they were.
#pragma once

#include <optional>

#include "base/json.h"
#include "trainer/families/hugging_face/conversions.h"

namespace tessera {

// Returns the text model's config, or nullopt unless `config` is of a known wrapper.
std::optional<Json> TextConfigOf(const Json& config);
// The inverse: returns the wrapper's `config` around another text model.
Json WithTextConfig(Json config, Json text);

// A wrapper's tensors.
struct WrappedTensors {
  static WrappedTensors Of(TensorMap all);
  TensorMap Joined() &&;

  TensorMap text;  // Under the names that the text model has alone.
  TensorMap others;
  Conversion names;
};

}  // namespace tessera
