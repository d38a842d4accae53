// Turns one protein into one sample, as the features.h of models/evoformer or models/alphafold
// describes it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "models/model.h"
#include "parallel/range.h"
#include "trainer/data/protein/proteins.h"

namespace tessera {

// What AlphaFold's samples have beyond an Evoformer's.
struct AlphaFoldSampleOptions {
  int64_t passes = 1;
  int64_t extra_sequences = 1;
  int64_t templates = 0;
  int64_t deleted_blocks = 0;
  bool draws_templates = false;  // If false, a sample has the first templates.
  bool has_targets = true;
};

struct SampleOptions {
  int64_t sequences = 1;  // A smaller alignment is padded.
  int64_t residues = 1;
  double hidden_fraction = 0;
  uint64_t seed = 0;
  std::optional<AlphaFoldSampleOptions> alphafold;  // Unset for an Evoformer.
};

// A batch that is all padding.
Batch BlankBatch(int64_t samples, const SampleOptions& options);

// Views of one entry of dim 0 of a batch's tensors.
Batch SampleOf(const Batch& batch, int64_t index);

// Fills a blank sample. An Evoformer's is the query and a random choice of the other rows, randomly
// cropped, with some residues outside the query masked ("hidden") for the model to predict.
void FillSample(const Protein& protein, int64_t position, const SampleOptions& options,
                const Batch& sample);

// The random choices of one of AlphaFold's samples.
struct AlphaFoldDraws {
  static AlphaFoldDraws Of(const Protein& protein, int64_t position, const SampleOptions& options);

  struct Pass {
    std::vector<int64_t> deleted_blocks;  // The first row of each.
    // All rows but the query. Of those that are not deleted, the first are the cluster centres, and
    // the next the extra MSA.
    std::vector<int64_t> order;
    // Uniform numbers, [sequences, columns] in float32, for each residue of each centre: whether it
    // is masked, and what then replaces it.
    at::Tensor masking;
    at::Tensor replacement;
  };

  int64_t crop_start = 0;
  std::vector<int64_t> templates;
  std::vector<Pass> passes;
};

void FillAlphaFoldSample(const Protein& protein, const AlphaFoldDraws& draws,
                         const SampleOptions& options, const Batch& sample);

// Fills the distogram's targets, [residues, residues], for the columns in `crop`.
void FillDistanceBins(const Positions& positions, Range crop, const at::Tensor& target);

}  // namespace tessera
