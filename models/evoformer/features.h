// The tensors in a batch of multiple sequence alignments (MSAs). A sample is S sequences of R
// residues, and the query sequence comes first.
//
//   "msa"            [batch, S, R]  int64  A residue, kUnknownResidue, kGap or kHiddenResidue
//   "deletions"      [batch, S, R]  int64  The residues dropped before this column
//   "msa_mask"       [batch, S, R]  bool   False for padding
//   "msa_targets"    [batch, S, R]  int64  What is hidden, and elsewhere kIgnoredTarget
//   "distance_bins"  [batch, R, R]  int64  kIgnoredTarget where the distance is not known
#pragma once

#include <cstdint>
#include <string_view>

namespace tessera {

inline constexpr std::string_view kResidueLetters = "ARNDCQEGHILKMFPSTWYVX-";
inline constexpr uint8_t kUnknownResidue = 20;
inline constexpr uint8_t kGap = 21;
inline constexpr uint8_t kHiddenResidue = 22;
inline constexpr int64_t kMsaClasses = 23;

// A distance's bin index is the number of bin edges below it. The edges are in ångströms.
inline constexpr int64_t kDistanceBins = 64;
inline constexpr double kFirstEdge = 2.3125;
inline constexpr double kBinWidth = 0.3125;
// This many of the first bins lie below 8 Å, which counts as a contact.
inline constexpr int64_t kContactBins = 19;

}  // namespace tessera
