// The atoms of each kind of residue, and how torsion angles place them.
//
// A residue has up to 14 heavy atoms, which begin with N, C-alpha, C, O and C-beta. They form up to
// 6 rigid groups: the backbone, the oxygen that psi turns, and those that the chi angles turn. Its
// 7 torsion angles are omega, phi, psi and the four chi angles, each as a sine and a cosine.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "models/alphafold/frames.h"

namespace tessera {

inline constexpr int64_t kAtoms = 14;
inline constexpr int64_t kNitrogen = 0;
inline constexpr int64_t kAlphaCarbon = 1;
inline constexpr int64_t kCarbon = 2;
inline constexpr int64_t kOxygen = 3;
inline constexpr int64_t kBetaCarbon = 4;

inline constexpr int64_t kAtomKinds = 37;  // The names of heavy atoms among all residues, with OXT.
inline constexpr int64_t kRigidGroups = 6;
inline constexpr int64_t kTorsions = 7;
inline constexpr int64_t kChiAngles = 4;
inline constexpr int64_t kSwappedAtoms = 4;  // The most that a residue has.

// By how much two atoms' van der Waals spheres may overlap, in ångströms.
inline constexpr double kAllowedOverlap = 1.5;
// By how many standard deviations a bond's length or angle may be off.
inline constexpr double kAllowedDeviations = 12;

// The names of a residue's atoms. An unknown residue has those of alanine.
const std::vector<std::string>& AtomNames(int64_t residue);

// Tables on the CPU, whose dim 0 is the index into kResidueLetters. An unknown residue and a gap
// have no atoms here. Masks and numbers are float64.
struct ResidueTables {
  static const ResidueTables& Get();

  at::Tensor has_atom;    // [14]
  at::Tensor kind;        // [14] int64, below kAtomKinds.
  at::Tensor radius;      // [14]
  at::Tensor group;       // [14] int64
  at::Tensor position;    // [14, 3], in the group's frame.
  at::Tensor shortest;    // [14, 14]: the allowed distances between a residue's atoms.
  at::Tensor longest;     // [14, 14]
  at::Tensor swapped;     // [14] int64: each atom's partner in the other naming, or itself.
  at::Tensor ambiguous;   // [4] int64: the atoms that have a partner, and then zeros.
  at::Tensor has_group;   // [6]
  at::Tensor axis_atoms;  // [6, 3] int64: the start and end of the x axis, and an atom towards y.
  Frames at_zero;         // [6]: each group's frame within the one before, at an angle of 0.
  at::Tensor has_chi;     // [4]
  at::Tensor chi_atoms;   // [4, 4] int64
  at::Tensor chi_sign;    // [4]: -1 where half a turn gives the same structure, and otherwise 1.
};

// The rows of `table` for `residues`, on the device of `like`. Numbers also take its dtype.
at::Tensor LookUp(const at::Tensor& table, const at::Tensor& residues, const at::Tensor& like);

// The atoms of `atoms` [..., 14, width] with these `indices` [..., a] or [..., a, b], as
// [..., a, width] or [..., a, b, width].
at::Tensor TakeAtoms(const at::Tensor& atoms, const at::Tensor& indices);

// The atoms of some `residues` [...] in space.
struct Conformation {
  // Places them by their backbones' frames [...] and their torsions [..., 7, 2]. `groups`, if not
  // null, gets the frames [..., 6] of the rigid groups.
  static Conformation FromTorsions(const at::Tensor& residues, const Frames& backbone,
                                   const at::Tensor& torsions, Frames* groups = nullptr);

  template <typename Value>
  struct Masked {
    Value values;
    at::Tensor mask;  // 1 where all atoms that define the value are there, and otherwise 0.
  };

  Masked<Frames> Backbone() const;  // [...]
  Masked<Frames> Groups() const;    // [..., 6]
  // C-beta, or C-alpha for glycine: [..., 3].
  Masked<at::Tensor> BetaCarbons() const;
  // [..., 7, 2], and 0 where they are masked. The last dim of `residues` must be the chain.
  Masked<at::Tensor> Torsions() const;

  Conformation Map(const auto& function) const {
    return {function(residues), function(atoms), function(mask)};
  }

  at::Tensor residues;  // [...] int64
  at::Tensor atoms;     // [..., 14, 3]
  at::Tensor mask;      // [..., 14], in the atoms' dtype.
};

}  // namespace tessera
