// Registers AlphaFold with the trainer. Its parameters have OpenFold's names, so it exports as any
// model does.
#include "models/alphafold/alphafold.h"

#include "trainer/config/options.h"
#include "trainer/families/built_ins.h"
#include "trainer/families/openfold_names.h"
#include "trainer/families/protein_data.h"
#include "trainer/families/structure_prediction.h"

namespace tessera {

void AddAlphaFold(Registry& registry) {
  using Message = config::AlphaFold;
  const auto options_of = [](const Message& message) {
    return OptionsFrom<AlphaFoldOptions>(message);
  };
  registry.AddModel<Message>(
      [=](const Message& message, const ModelLayout& layout) {
        return MakeAlphaFold(options_of(message), layout);
      },
      {.import_weights =
           [](const Message&, ImportedWeights& weights) {
             return AdoptOpenFoldNames(weights.stored);
           },
       .open_data =
           [=](const Message& message, const SourceRequest& request) {
             return ProteinsFrom(request, options_of(message));
           },
       .fill_defaults = FillDefaults<AlphaFoldOptions>,
       .predict =
           [=](const Message& message, const PredictRequest& request) {
             return PredictStructures(options_of(message), request);
           }});
}

}  // namespace tessera
