// The tensors in a batch for AlphaFold. A sample is a protein of R residues. It has S cluster
// centres and E extra sequences, drawn anew for each of P passes, and T templates. T may be 0.
//
//   "query"               [batch, R]            int64    kUnknownResidue in the padding
//   "residue_mask"        [batch, R]            bool     False for padding
//
//   "msa"                 [batch, P, S, R]      int64    These four are as in the Evoformer's
//   "deletions"           [batch, P, S, R]      int64    features.h.
//   "msa_mask"            [batch, P, S, R]      bool
//   "msa_targets"         [batch, P, S, R]      int64
//   "cluster_profile"     [batch, P, S, R, 23]  float32  The shares of the residues in each cluster
//   "cluster_deletions"   [batch, P, S, R]      float32  Their mean over each cluster
//   "extra_msa"           [batch, P, E, R]      uint8
//   "extra_deletions"     [batch, P, E, R]      int32
//   "extra_mask"          [batch, P, E, R]      bool
//
//   "template_mask"       [batch, T]            bool     False for padding
//   "template_residues"   [batch, T, R]         int64    kGap where the template has none
//   "template_atoms"      [batch, T, R, 14, 3]  float64  In ångströms, in the order of residues.h
//   "template_atom_mask"  [batch, T, R, 14]     bool     False for an atom that is not resolved
//
// These are the targets. For a batch without "atoms", the model predicts in place of a loss.
//
//   "atoms"               [batch, R, 14, 3]     float64
//   "atom_mask"           [batch, R, 14]        bool
//   "distance_bins"       [batch, R, R]         int64    As in the Evoformer's features.h
//   "resolution"          [batch]               float64  Of the experiment, or 0 if unknown
#pragma once

#include <ATen/core/Tensor.h>

namespace tessera {

// The centre of the last bin of the predicted aligned error, in ångströms.
inline constexpr double kMaxAlignedError = 31.75;

// What the model predicts for one sample.
struct PredictedStructure {
  // `packed` is the sample's row of the model's prediction.
  static PredictedStructure Unpack(const at::Tensor& packed);

  at::Tensor atoms;  // [R, 14, 3]. All atoms of an unknown residue lie at its C-alpha.
  at::Tensor plddt;  // [R], from 0 to 100.
  // These two are undefined if the model lacks their head.
  at::Tensor aligned_error;  // [R, R]: the error of the column's residue in the row's frame.
  at::Tensor tm_score;       // A scalar.
};

}  // namespace tessera
