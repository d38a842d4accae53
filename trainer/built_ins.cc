#include "trainer/built_ins.h"

#include "models/llama/llama.h"
#include "trainer/config/llama_options.h"
#include "trainer/config/token_data.h"

namespace tessera {

void AddBuiltIns(Registry& registry) {
  registry.AddModel<config::Llama>([](const config::Llama& llama, const ModelLayout& layout) {
    return MakeLlama(LlamaOptionsFrom(llama), layout);
  });
  registry.AddSource<config::Data>(TokensFrom);
}

}  // namespace tessera
