// AlphaFold2's input embedding, with relative positions, under OpenFold's names and shapes.
#pragma once

#include <memory>

#include "models/evoformer/block.h"
#include "models/evoformer/options.h"
#include "models/layers/linear.h"
#include "models/model.h"

namespace tessera {

class InputEmbedder : public ShardedModule {
 public:
  InputEmbedder(const EvoformerOptions& options, Kernels kernels);

  // Returns the MSA and pair grids, sharded as `msa_held` and `pair_held`. Each rank computes only
  // its own rows.
  MsaAndPair forward(const Batch& batch, const Sharding& msa_held, const Sharding& pair_held) const;

 private:
  std::shared_ptr<Linear> query_to_rows_;
  std::shared_ptr<Linear> query_to_columns_;
  std::shared_ptr<Linear> query_to_msa_;
  std::shared_ptr<Linear> msa_;
  std::shared_ptr<Linear> offsets_;
};

}  // namespace tessera
