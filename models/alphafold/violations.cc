// The violation loss of structure_losses.h.
#include <ATen/ATen.h>

#include "autograd/differentiable.h"
#include "models/alphafold/structure_losses.h"
#include "models/evoformer/features.h"

namespace tessera {
namespace {

// The bond from each of this rank's residues to the next, and the angles at both of its ends.
at::Tensor PeptideViolations(const Conformation& all, const ResidueRows& rows) {
  const auto next = [](const at::Tensor& x) {
    return at::cat({x.slice(1, 1), at::zeros_like(x.narrow(1, 0, 1))}, 1);
  };
  const at::Tensor is_known = all.mask.select(-1, kAlphaCarbon);
  const at::Tensor bonds = is_known * next(is_known);
  const at::Tensor first = rows.Own(all.atoms);
  const at::Tensor second = rows.Own(next(all.atoms));
  const at::Tensor bond = second.select(2, kNitrogen) - first.select(2, kCarbon);
  const at::Tensor length = Lengths(bond, 1e-6);
  const auto cosine = [&](const at::Tensor& arm) {
    return (arm * bond).sum(-1) / (Lengths(arm, 1e-6) * length);
  };
  const auto excess = [](const at::Tensor& error, const auto& deviation) {
    return ((error.square() + 1e-6).sqrt() - deviation * kAllowedDeviations).relu();
  };
  const at::Tensor before_proline = rows.Own(next(all.residues))
                                        .eq(static_cast<int64_t>(kResidueLetters.find('P')))
                                        .to(length.dtype());
  // The angle at C takes the deviation of the bond's length, as in DeepMind's code.
  const at::Tensor sum =
      excess(length - (1.329 + 0.012 * before_proline), 0.014 + 0.002 * before_proline) +
      excess(cosine(first.select(2, kAlphaCarbon) - first.select(2, kCarbon)) + 0.4473, 0.014) +
      excess(cosine(second.select(2, kNitrogen) - second.select(2, kAlphaCarbon)) + 0.5203, 0.0353);
  return (sum * rows.Own(bonds)).sum(1) / bonds.sum(1).clamp_min(1);
}

at::Tensor ViolationsWithinResidues(const Conformation& own) {
  const ResidueTables& tables = ResidueTables::Get();
  const at::Tensor distances = Lengths(own.atoms.unsqueeze(3) - own.atoms.unsqueeze(2), 1e-10);
  const at::Tensor excess = (LookUp(tables.shortest, own.residues, distances) - distances).relu() +
                            (distances - LookUp(tables.longest, own.residues, distances)).relu();
  return 2 * excess.flatten(1).sum(1);  // A pair counts for both of its atoms.
}

// Sums how deep each of this rank's atoms reaches into the atoms of other residues.
at::Tensor Clashes(const Conformation& own, const Conformation& all, const ResidueRows& rows) {
  // DeepMind's code spares disulfide bonds by sparing the sixth atom of any two residues.
  constexpr int64_t kSulfur = 5;
  const bool needs_gradient = at::GradMode::is_enabled();
  const at::Tensor sums = at::zeros({own.atoms.size(0)}, own.atoms.options());
  const at::Tensor gradient = at::zeros_like(own.atoms);
  {
    const at::NoGradGuard no_grad;
    const at::Tensor others = all.atoms.flatten(1, 2);
    // An absent atom's radius keeps it out of every clash.
    const at::Tensor radii = LookUp(ResidueTables::Get().radius, all.residues, others)
                                 .masked_fill(all.mask.eq(0), -kAllowedOverlap - 2);
    const int64_t count = all.atoms.size(1);
    const at::Tensor index = at::arange(count, all.residues.options());
    const int64_t width = others.size(0) * others.size(1) * kAtoms;
    for (const Range some : RowChunks(others, own.atoms.size(1), width)) {
      const auto part = [&](const at::Tensor& x) {
        return rows.Own(x).slice(1, some.begin, some.end);
      };
      const at::Tensor atoms = part(all.atoms).flatten(1, 2);
      const at::Tensor distances = SquaredDistances(atoms, others).add_(1e-10).sqrt_();
      const at::Tensor depths =
          (part(radii).flatten(1).unsqueeze(2) - kAllowedOverlap + radii.flatten(1).unsqueeze(1))
              .sub_(distances)
              .relu_();
      const at::Tensor by_residue =
          depths.view({atoms.size(0), some.size(), kAtoms, count, kAtoms});
      const auto between = [&](int64_t a, int64_t b) {
        return by_residue.select(4, b).select(2, a);
      };
      const at::Tensor offsets = index - part(index.view({1, count, 1}));
      by_residue.masked_fill_(offsets.eq(0).unsqueeze(2).unsqueeze(-1), 0);
      between(kCarbon, kNitrogen).masked_fill_(offsets.eq(1), 0);
      between(kNitrogen, kCarbon).masked_fill_(offsets.eq(-1), 0);
      between(kSulfur, kSulfur).zero_();
      sums.add_(depths.flatten(1).sum(1));
      if (!needs_gradient) continue;
      const at::Tensor pushes = depths.sign_().div_(distances);
      for (int64_t axis = 0; axis < 3; ++axis) {
        const at::Tensor towards = others.select(2, axis).unsqueeze(1) - atoms.narrow(2, axis, 1);
        gradient.slice(1, some.begin, some.end)
            .select(-1, axis)
            .copy_(towards.mul_(pushes).sum(2).unflatten(1, {some.size(), kAtoms}));
      }
    }
  }
  // The sum over all ranks has each pair twice, so an atom's gradient is twice that of its own row.
  return Differentiable("Clashes", {own.atoms}, {sums}, {gradient}, [](const Backward& in) {
    return Tensors{in.saved[0] * (2 * in.grads[0]).view({in.grads[0].size(0), 1, 1, 1})};
  })[0];
}

}  // namespace

at::Tensor ViolationLoss(const Conformation& own, const at::Tensor& residues,
                         const ResidueRows& rows) {
  const Conformation all{residues, rows.All(own.atoms),
                         LookUp(ResidueTables::Get().has_atom, residues, own.atoms)};
  return PeptideViolations(all, rows) + (ViolationsWithinResidues(own) + Clashes(own, all, rows)) /
                                            all.mask.flatten(1).sum(1).clamp_min(1);
}

}  // namespace tessera
