// How close predicted C-alpha atoms are to the true ones. None of this has a gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include "models/alphafold/residue_rows.h"

namespace tessera {

// The local distance difference test (lDDT) checks each true distance below 15 Å at four
// tolerances. Its score is the share of the checks that pass.
struct LddtChecks {
  at::Tensor passed;  // Both are [batch, own residues], in float64.
  at::Tensor made;
};

// The points are [batch, R, 3], and `mask` [batch, R] is 1 where a true one is known.
LddtChecks CheckDistances(const at::Tensor& predicted, const at::Tensor& truth,
                          const at::Tensor& mask, const ResidueRows& rows);

// The distance d0 at which a residue adds 1/2 to the TM-score of a protein of `residues`.
at::Tensor TmScale(const at::Tensor& residues);

// Each under the superposition that is best for it.
struct Superposed {
  double tm_score = 0;
  double rmsd = 0;
};

// The points are [count, 3], and there is at least one. It runs on the CPU.
Superposed Superpose(const at::Tensor& predicted, const at::Tensor& truth);

}  // namespace tessera
