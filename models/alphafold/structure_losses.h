// The losses on a predicted structure. Each returns [batch]: this rank's share of each sample's
// loss, which ResidueRows::Sum completes. They are collectives.
//
// `truth` has all residues. A sample with no true atoms gets 0, except from ViolationLoss.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "models/alphafold/residue_rows.h"
#include "models/alphafold/residues.h"
#include "models/alphafold/structure_module.h"

namespace tessera {

// The frame aligned point error (FAPE) of the C-alpha atoms in the backbone's frames, as a mean
// over the layers.
at::Tensor BackboneFape(const Structure& predicted, const Conformation& truth,
                        const ResidueRows& rows, bool clamps);

// The FAPE of all atoms in the frames of all rigid groups. Where half a turn of a side chain only
// exchanges its atoms' names, the truth takes the naming that is closer to the prediction.
at::Tensor SideChainFape(const Structure& predicted, const Conformation& truth,
                         const ResidueRows& rows);

// The squared error of the chi angles, and a small term that keeps the raw torsions near a length
// of 1. Both are means over the layers.
at::Tensor TorsionLoss(const Structure& predicted, const Conformation& truth,
                       const at::Tensor& residue_mask, const ResidueRows& rows);

// How far the peptide bonds, their angles and the distances between atoms are beyond what chemistry
// allows. `own` has this rank's residues, and `residues` all.
at::Tensor ViolationLoss(const Conformation& own, const at::Tensor& residues,
                         const ResidueRows& rows);

// The losses over all pairs of atoms take some rows at a time, and compute their gradients as they
// go. This returns the ranges of `rows` to take, if each has `width` values.
std::vector<Range> RowChunks(const at::Tensor& like, int64_t rows, int64_t width);

}  // namespace tessera
