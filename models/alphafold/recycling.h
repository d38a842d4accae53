// Adds what one pass of AlphaFold has found to the embeddings of the next, under OpenFold's names.
#pragma once

#include <memory>
#include <vector>

#include "models/evoformer/block.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/sharded_module.h"

namespace tessera {

class RecyclingEmbedder : public ShardedModule {
 public:
  RecyclingEmbedder(const EvoformerOptions& options, Kernels kernels);

  // `recycled` is empty in the first pass. After that it has this rank's rows of the MSA's first
  // row and of the pair representation, and all C-beta atoms, [batch, R, 3].
  MsaAndPair forward(const MsaAndPair& x, std::vector<at::Tensor> recycled,
                     const Sharding& msa_held, const Sharding& pair_held) const;

 private:
  std::shared_ptr<Linear> distances_;
  std::shared_ptr<LayerNorm> msa_norm_;
  std::shared_ptr<LayerNorm> pair_norm_;
};

// This rank's part of the first row of an MSA that is sharded as `held`: that row on the first
// rank, and no rows on the others. It is sharded as held.Resized(kRowDim, 1).
at::Tensor FirstRow(const at::Tensor& msa, const Sharding& held);

}  // namespace tessera
