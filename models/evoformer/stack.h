// OpenFold's EvoformerStack, with its parameter names, for a model of your own.
//
//   auto stack = std::make_shared<EvoformerStack>(options, ModelLayout{.axial = axial});
//   InitializeParameters(*stack, /*seed=*/1);
//   const MicroBatch place{.seed = 1, .step = step};
//   const EvoformerStack::Output y = stack->forward({msa, pair}, {msa_mask, pair_mask}, place);
#pragma once

#include <memory>
#include <vector>

#include "models/evoformer/block.h"
#include "models/evoformer/options.h"
#include "models/layers/linear.h"
#include "models/model.h"

namespace tessera {

class EvoformerStack : public ShardedModule {
 public:
  struct Output {
    at::Tensor msa;
    at::Tensor pair;
    at::Tensor single;  // [batch, R, single_dim]
  };

  explicit EvoformerStack(const EvoformerOptions& options, const ModelLayout& layout = {});

  // All inputs, outputs and gradients are unsharded and the same on every rank. In training mode,
  // `batch` supplies dropout's seed, step and first sample.
  Output forward(const MsaAndPair& inputs, const MsaAndPair& masks, const MicroBatch& batch) const;

  const std::vector<std::shared_ptr<EvoformerBlock>>& blocks() const { return blocks_; }
  const Linear& single_projection() const { return *single_; }

 private:
  ModelLayout layout_;
  std::vector<std::shared_ptr<EvoformerBlock>> blocks_;
  std::shared_ptr<Linear> single_;
};

}  // namespace tessera
