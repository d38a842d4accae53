// Widens weights that were published in block-scaled fp8, as DeepSeek-V3's are, or in MXFP4, as
// gpt-oss's are.
#pragma once

#include "absl/status/status.h"
#include "trainer/families/hugging_face/config_keys.h"
#include "trainer/families/hugging_face/conversions.h"

namespace tessera {

// Refuses a "quantization_config" of any other method.
void CheckQuantization(const ConfigKeys& keys);

// Replaces each quantized tensor and its scales by a float32 view. `config` is the folder's
// config.json, which has passed CheckQuantization.
absl::Status WidenQuantized(const Json& config, TensorMap& tensors);

}  // namespace tessera
