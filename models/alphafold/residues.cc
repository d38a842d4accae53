#include "models/alphafold/residues.h"

#include <ATen/ATen.h>

#include "models/evoformer/features.h"
#include "parallel/range.h"
#include "parallel/transfer.h"

namespace tessera {
namespace {

// Turns each frame about its x axis by `angles` [..., 2].
Frames Turned(const Frames& frames, const at::Tensor& angles) {
  const std::vector<at::Tensor> axes = frames.rotation.unbind(-1);
  const at::Tensor sine = angles.narrow(-1, 0, 1);
  const at::Tensor cosine = angles.narrow(-1, 1, 1);
  return {at::stack({axes[0], cosine * axes[1] + sine * axes[2], cosine * axes[2] - sine * axes[1]},
                    -1),
          frames.translation};
}

// 1 where all atoms along the last dim of `indices` are there.
at::Tensor HasAll(const at::Tensor& mask, const at::Tensor& indices) {
  return TakeAtoms(mask.unsqueeze(-1), indices).squeeze(-1).amin(-1);
}

}  // namespace

at::Tensor LookUp(const at::Tensor& table, const at::Tensor& residues, const at::Tensor& like) {
  const at::Tensor there =
      CopyToDevice(table.is_floating_point() ? table.to(like.dtype()) : table, like.device());
  return there.index_select(0, residues.flatten()).unflatten(0, residues.sizes());
}

at::Tensor TakeAtoms(const at::Tensor& atoms, const at::Tensor& indices) {
  const int64_t dim = atoms.dim() - 2;
  const at::Tensor flat = indices.flatten(dim).unsqueeze(-1);
  return atoms.gather(dim, flat.expand(Resized(flat.sizes(), dim + 1, atoms.size(-1))))
      .unflatten(dim, indices.sizes().slice(dim));
}

Conformation Conformation::FromTorsions(const at::Tensor& residues, const Frames& backbone,
                                        const at::Tensor& torsions, Frames* groups) {
  const ResidueTables& tables = ResidueTables::Get();
  const auto look_up = [&](const at::Tensor& table) { return LookUp(table, residues, torsions); };
  const int64_t dim = residues.dim();
  const Frames turned =  // By psi and the chi angles. Omega and phi move no heavy atom.
      Turned(tables.at_zero.Map([&](const at::Tensor& x) { return look_up(x.slice(1, 1)); }),
             torsions.slice(dim, kTorsions - kChiAngles - 1));
  std::vector<Frames> each = {backbone};
  for (int64_t i = 0; i + 1 < kRigidGroups; ++i) {
    each.push_back((i < 2 ? backbone : each.back()) *
                   turned.Map([&](const at::Tensor& x) { return x.select(dim, i); }));
  }
  const Frames all = Frames::Stack(each, dim);
  if (groups != nullptr) *groups = all;

  // Each atom takes its group's frame by a matmul, whose backward is deterministic on a GPU.
  const at::Tensor members = look_up(tables.group)
                                 .unsqueeze(-1)
                                 .eq(at::arange(kRigidGroups, residues.options()))
                                 .to(torsions.dtype());
  const Frames own{members.matmul(all.rotation.flatten(-2)).unflatten(-1, {3, 3}),
                   members.matmul(all.translation)};
  const at::Tensor mask = look_up(tables.has_atom);
  const at::Tensor atoms = own.ToGlobal(look_up(tables.position).unsqueeze(-2)).squeeze(-2);
  return {residues, atoms * mask.unsqueeze(-1), mask};
}

Conformation::Masked<Frames> Conformation::Backbone() const {
  const at::Tensor origin = atoms.select(-2, kAlphaCarbon);
  return {
      Frames::At(origin, atoms.select(-2, kCarbon) - origin, atoms.select(-2, kNitrogen) - origin),
      mask.narrow(-1, 0, 3).amin(-1)};
}

Conformation::Masked<Frames> Conformation::Groups() const {
  const ResidueTables& tables = ResidueTables::Get();
  const at::Tensor indices = LookUp(tables.axis_atoms, residues, atoms);
  const std::vector<at::Tensor> p = TakeAtoms(atoms, indices).unbind(-2);
  const at::Tensor x = p[1] - p[0];
  x.select(-2, 0).neg_();  // The backbone's x axis points from C-alpha to C.
  return {Frames::At(p[1], x, p[2] - p[1]),
          HasAll(mask, indices) * LookUp(tables.has_group, residues, atoms)};
}

Conformation::Masked<at::Tensor> Conformation::BetaCarbons() const {
  const at::Tensor is_glycine = residues.eq(static_cast<int64_t>(kResidueLetters.find('G')));
  return {at::where(is_glycine.unsqueeze(-1), atoms.select(-2, kAlphaCarbon),
                    atoms.select(-2, kBetaCarbon)),
          at::where(is_glycine, mask.select(-1, kAlphaCarbon), mask.select(-1, kBetaCarbon))};
}

Conformation::Masked<at::Tensor> Conformation::Torsions() const {
  const ResidueTables& tables = ResidueTables::Get();
  const at::Tensor indices = LookUp(tables.chi_atoms, residues, atoms);
  // The last coordinate is the mask.
  const at::Tensor own = at::cat({atoms, mask.unsqueeze(-1)}, -1);
  // C-alpha and C of the residue before, and then N, C-alpha, C and O.
  const at::Tensor chain =
      at::cat({at::constant_pad_nd(own.narrow(-2, kAlphaCarbon, 2), {0, 0, 0, 0, 1, -1}),
               own.narrow(-2, 0, 4)},
              -2);
  const at::Tensor fours = at::cat(
      {at::stack({chain.narrow(-2, 0, 4), chain.narrow(-2, 1, 4), chain.narrow(-2, 2, 4)}, -3),
       TakeAtoms(own, indices)},
      -3);
  const at::Tensor known =
      fours.select(-1, 3).amin(-1) *
      at::constant_pad_nd(LookUp(tables.has_chi, residues, atoms), {kTorsions - kChiAngles, 0}, 1);
  const at::Tensor angles = Dihedrals(fours.narrow(-1, 0, 3)) * known.unsqueeze(-1);
  angles.select(-2, 2).neg_();  // The oxygen is opposite the next nitrogen, which defines psi.
  return {angles, known};
}

}  // namespace tessera
