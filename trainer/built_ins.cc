#include "trainer/built_ins.h"

#include "models/evoformer/evoformer.h"
#include "models/llama/llama.h"
#include "trainer/config/evoformer_options.h"
#include "trainer/config/llama_options.h"
#include "trainer/sources/protein_data.h"
#include "trainer/sources/token_data.h"

namespace tessera {

void AddBuiltIns(Registry& registry) {
  registry.AddModel<config::Llama>([](const config::Llama& llama, const ModelLayout& layout) {
    return MakeLlama(LlamaOptionsFrom(llama), layout);
  });
  registry.AddModel<config::Evoformer>(
      [](const config::Evoformer& evoformer, const ModelLayout& layout) {
        return MakeEvoformer(EvoformerOptionsFrom(evoformer), layout);
      });
  registry.AddSource<config::Data>([](const config::Data& data, const SourceRequest& request) {
    return (request.input == Model::Input::kAlignments ? ProteinsFrom : TokensFrom)(data, request);
  });
}

}  // namespace tessera
