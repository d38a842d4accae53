// AlphaFold2's input embedding, with relative positions, under OpenFold's names and shapes.
#pragma once

#include <cstdint>
#include <memory>

#include "models/evoformer/block.h"
#include "models/evoformer/features.h"
#include "models/evoformer/options.h"
#include "models/layers/linear.h"
#include "models/model.h"

namespace tessera {

// at::one_hot would wait for a GPU.
at::Tensor OneHot(const at::Tensor& ids, int64_t classes, at::ScalarType dtype);

// For each entry of an MSA: its residue, whether deletions precede it, and how many.
inline constexpr int64_t kSequenceFeatures = kMsaClasses + 2;
at::Tensor SequenceFeatures(const at::Tensor& msa, const at::Tensor& deletions,
                            at::ScalarType dtype);

class InputEmbedder : public ShardedModule {
 public:
  // Rows of an MSA, each the centre of a cluster of sequences. They are [batch, rows, R], and the
  // profile has a last dim of kMsaClasses.
  struct Clusters {
    at::Tensor msa;
    at::Tensor deletions;
    at::Tensor profile;
    at::Tensor mean_deletions;
  };

  InputEmbedder(const EvoformerOptions& options, Kernels kernels);

  // Returns this rank's rows of the MSA and pair grids, which are sharded as `msa_held` and
  // `pair_held`. `residues` is the query, [batch, R], and `own` has just this rank's rows.
  MsaAndPair forward(const at::Tensor& residues, const Clusters& own, const Sharding& msa_held,
                     const Sharding& pair_held) const;

 private:
  std::shared_ptr<Linear> query_to_rows_;
  std::shared_ptr<Linear> query_to_columns_;
  std::shared_ptr<Linear> query_to_msa_;
  std::shared_ptr<Linear> msa_;
  std::shared_ptr<Linear> offsets_;
};

}  // namespace tessera
