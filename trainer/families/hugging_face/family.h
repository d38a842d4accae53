// A family of transformers' models, as a mapping to the decoder's options and parameters. Each is a
// few lines in trainer/families/decoders/.
#pragma once

#include <vector>

#include "models/llama/options.h"
#include "trainer/families/hugging_face/common_keys.h"
#include "trainer/families/hugging_face/conversions.h"

namespace tessera {

struct Family {
  const char* model_type;
  const char* architecture;
  // JSON: the defaults of transformers' config class, where they differ from LlamaConfig's, and for
  // each key that only this family has.
  const char* defaults;
  // Reads or writes the keys, and sets the options that the family fixes. Writing need not check
  // that the family can express the options: the file is read back, and compared with them.
  void (*map_config)(const ConfigKeys&, LlamaOptions&);
  // Null if the tensors have the parameters' names and shapes. The options are resolved.
  Conversions (*map_tensors)(const LlamaOptions&) = nullptr;
  // Whether its folders name code of their own, which transformers has since built in.
  bool ignores_auto_map = false;
  // Whether the outputs of an expert's gate and up layers alternate in their fused weight.
  bool interleaves_gates = false;
};
using Families = std::vector<Family>;

// All families, in the order in which an export tries them.
const Families& AllFamilies();

Families LlamaFamilies();
Families QwenFamilies();
Families QwenHybridFamilies();
Families OlmoFamilies();
Family Gemma3();
Family Phi3();
Family SmolLm3();
Family Granite();
Family DeepSeekV3();
Family GptOss();
Family Gpt2();

}  // namespace tessera
