// AlphaFold's heads and losses, under OpenFold's names: those of the trunk, those of the structure,
// and the three heads that say how far to trust it.
#pragma once

#include <memory>
#include <vector>

#include "models/alphafold/options.h"
#include "models/alphafold/residue_rows.h"
#include "models/alphafold/structure_module.h"
#include "models/evoformer/heads.h"
#include "models/model.h"

namespace tessera {

class AlphaFoldHeads : public EvoformerHeads {
 public:
  AlphaFoldHeads(const AlphaFoldOptions& options, Kernels kernels);

  // Each term is a mean over the samples that have its targets, of each sample's own mean.
  std::vector<LossTerm> Terms() const;

  // Adds the sums of all terms but the trunk's two. `single` and `pair` are the trunk's.
  void AddLosses(const at::Tensor& single, const at::Tensor& pair, const Structure& structure,
                 const ResidueRows& rows, const MicroBatch& batch, Stage::Output& output) const;

  // Returns what PredictedStructure::Unpack takes, for all residues.
  at::Tensor Predict(const at::Tensor& pair, const Structure& structure, const ResidueRows& rows,
                     const at::Tensor& residue_mask) const;

 private:
  class PlddtHead;

  AlphaFoldOptions options_;
  Kernels kernels_;
  std::shared_ptr<PlddtHead> plddt_;
  std::shared_ptr<Linear> resolved_;
  std::shared_ptr<Linear> aligned_error_;  // May be null.
};

}  // namespace tessera
