// The trunk of AlphaFold2, with OpenFold's parameter names: the input embedding, the Evoformer
// stack, and the masked-MSA and distogram heads. It has no structure module, and so predicts
// distances but no coordinates. It has no templates, extra MSA or recycling either.
//
// features.h describes a batch. The loss terms are "masked_msa" and "distogram", each a mean
// cross-entropy.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "models/evoformer/options.h"
#include "models/model.h"

namespace tessera {

// Builds the model, whose stages are "input_embedder", each "evoformer.blocks.N", and "aux_heads".
absl::StatusOr<std::shared_ptr<Model>> MakeEvoformer(const EvoformerOptions& options,
                                                     const ModelLayout& layout = {});

}  // namespace tessera
