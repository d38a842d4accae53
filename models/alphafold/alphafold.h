// The whole of AlphaFold2 for one chain, with OpenFold's parameter names: the embeddings, the
// template and extra-MSA stacks, the Evoformer, the structure module and all heads.
//
// features.h describes a batch, and heads.cc lists the loss terms. Axial parallelism splits every
// stage, the structure module and the losses too.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "models/alphafold/options.h"
#include "models/model.h"

namespace tessera {

// Builds the model. Its stages are "input_embedder", those of "template_embedder",
// "extra_msa_embedder" and each "extra_msa_stack.blocks.N", each "evoformer.blocks.N", and
// "structure_module", which has the heads too.
absl::StatusOr<std::shared_ptr<Model>> MakeAlphaFold(const AlphaFoldOptions& options,
                                                     const ModelLayout& layout = {});

}  // namespace tessera
