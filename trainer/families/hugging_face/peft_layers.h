// Finds which of the decoder's linear layers make up each layer of a family's model in
// transformers, for PEFT's adapters.
#pragma once

#include <string>

#include "models/llama/options.h"
#include "trainer/checkpoint/peft_folder.h"
#include "trainer/families/hugging_face/family.h"

namespace tessera {

// `options` are resolved. `is_wrapped` says that the decoder is a multimodal model's text model.
PeftLayers PeftLayersOf(const Family& family, const LlamaOptions& options, bool is_wrapped);

}  // namespace tessera
