#include "trainer/families/built_ins.h"

#include <memory>

#include "trainer/families/protein_data.h"
#include "trainer/families/token_data.h"
#include "trainer/optimizer/adamw.h"

namespace tessera {

void AddBuiltIns(Registry& registry) {
  AddLlama(registry);
  AddEvoformer(registry);
  AddAlphaFold(registry);
  // If a `data` or `optimizer` block names no other kind, it is looked up by its own message type.
  registry.AddSource<config::Data>([](const config::Data& data, const SourceRequest& request) {
    return request.input == Model::Input::kAlignments ? ProteinsFrom(request)
                                                      : TokensFrom(data, request);
  });
  registry.AddOptimizer<config::Optimizer>([](const config::Optimizer& adamw, Kernels kernels) {
    return std::make_shared<AdamW>(
        AdamWOptions{adamw.beta1(), adamw.beta2(), adamw.epsilon(), kernels});
  });
}

}  // namespace tessera
