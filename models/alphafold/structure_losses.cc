#include "models/alphafold/structure_losses.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "autograd/differentiable.h"
#include "autograd/ops/gpu.h"

namespace tessera {
namespace {

constexpr double kFapeClamp = 10;  // In ångströms, as is the unit.
constexpr double kFapeUnit = 10;
constexpr double kFapeEpsilon = 1e-4;

// For each sample, the sum of min(|maps[f] points[p]|, clamp) over the rows f of `maps`
// [batch, F, 3, 7] and the rows p of `points` [batch, P, 7], weighted by both masks.
at::Tensor SumOfErrors(const at::Tensor& maps, const at::Tensor& map_mask, const at::Tensor& points,
                       const at::Tensor& point_mask, double clamp) {
  const bool needs_gradients = at::GradMode::is_enabled();
  const at::Tensor sums = at::zeros({maps.size(0)}, maps.options());
  const Tensors gradients = {at::zeros_like(maps), at::zeros_like(points)};
  {
    const at::NoGradGuard no_grad;
    for (const Range some : RowChunks(maps, maps.size(1), maps.size(0) * 3 * points.size(1))) {
      const auto part = [&](const at::Tensor& x) { return x.slice(1, some.begin, some.end); };
      const at::Tensor flat = part(maps).flatten(1, 2);
      const at::Tensor errors = flat.bmm(points.mT());
      const at::Tensor vectors = errors.unflatten(1, {some.size(), 3});
      const at::Tensor lengths = Lengths(vectors, kFapeEpsilon, 2);  // [batch, some, P]
      const at::Tensor weights = part(map_mask).unsqueeze(2) * point_mask.unsqueeze(1);
      sums.add_(lengths.clamp_max(clamp).mul_(weights).flatten(1).sum(1));
      if (!needs_gradients) continue;
      // This turns `errors` into their gradient.
      vectors.mul_(weights.div_(lengths).masked_fill_(lengths.gt(clamp), 0).unsqueeze(2));
      part(gradients[0]).copy_(errors.bmm(points).unflatten(1, {some.size(), 3}));
      gradients[1].add_(errors.mT().bmm(flat));
    }
  }
  return Differentiable("Fape", {maps, points}, {sums}, gradients, [](const Backward& in) {
    const at::Tensor scale = in.grads[0].unsqueeze(1).unsqueeze(1);
    return Tensors{in.saved[0] * scale.unsqueeze(1), in.saved[1] * scale};
  })[0];
}

// The frames are this rank's, [batch, F], and the points are all, [batch, P, 3]. `frame_count`
// [batch] is the sum of all ranks' frame masks.
at::Tensor Fape(const Frames& frames, const Conformation::Masked<Frames>& true_frames,
                const at::Tensor& frame_count, const at::Tensor& points,
                const Conformation::Masked<at::Tensor>& true_points, double clamp) {
  // A point's error in a frame is linear in the predicted point, the true point and 1.
  const auto offset = [](const Frames& x) {
    return x.rotation.mT().matmul(x.translation.unsqueeze(-1));
  };
  const at::Tensor maps = at::cat({frames.rotation.mT(), -true_frames.values.rotation.mT(),
                                   offset(true_frames.values) - offset(frames)},
                                  -1);
  const at::Tensor both = at::constant_pad_nd(at::cat({points, true_points.values}, -1), {0, 1}, 1);
  return SumOfErrors(maps, true_frames.mask, both, true_points.mask, clamp) /
         ((frame_count * true_points.mask.sum(1) + kFapeEpsilon) * kFapeUnit);
}

// For each of this rank's residues, whether its other naming gives its ambiguous atoms distances to
// all unambiguous ones that are closer to the predicted distances.
at::Tensor PrefersSwap(const at::Tensor& predicted, const Conformation& truth,
                       const ResidueRows& rows) {
  const at::NoGradGuard no_grad;
  const ResidueTables& tables = ResidueTables::Get();
  const at::Tensor swapped = LookUp(tables.swapped, truth.residues, predicted);
  const at::Tensor is_plain = swapped.eq(at::arange(kAtoms, swapped.options()));
  const at::Tensor ambiguous = rows.Own(LookUp(tables.ambiguous, truth.residues, predicted));
  const auto taken = [&](const at::Tensor& atoms) { return TakeAtoms(rows.Own(atoms), ambiguous); };
  const auto distances = [&](const at::Tensor& from, const at::Tensor& to) {
    return SquaredDistances(taken(from).flatten(1, 2), to.flatten(1, 2)).sqrt_();
  };
  const at::Tensor wanted = distances(predicted, predicted);
  const at::Tensor own_mask = taken((truth.mask * ~is_plain).unsqueeze(-1)).squeeze(-1);
  const auto error = [&](const at::Tensor& named) {
    const at::Tensor each = distances(named, truth.atoms).sub_(wanted).abs_();
    const at::Tensor sums = each.matmul((truth.mask * is_plain).flatten(1).unsqueeze(-1));
    return (sums.view(own_mask.sizes()) * own_mask).sum(-1);
  };
  return error(TakeAtoms(truth.atoms, swapped)).lt(error(truth.atoms));
}

}  // namespace

std::vector<Range> RowChunks(const at::Tensor& like, int64_t rows, int64_t width) {
  // A CPU's chunk stays in the cache, and a GPU's is worth its launches.
  const int64_t values = ops::IsCpu(like.device()) ? 1 << 17 : 1 << 26;
  return Chunks({0, rows}, CeilDiv(values, std::max<int64_t>(width, 1)));
}

at::Tensor BackboneFape(const Structure& predicted, const Conformation& truth,
                        const ResidueRows& rows, bool clamps) {
  // Each layer counts as a sample.
  const int64_t layers = predicted.backbones.translation.size(2);
  const auto by_layer = [](const at::Tensor& x) { return x.transpose(1, 2).flatten(0, 1); };
  const auto repeated = [&](const at::Tensor& x) {
    return x.unsqueeze(1).expand(Resized(x.unsqueeze(1).sizes(), 1, layers)).flatten(0, 1);
  };
  const auto own = [&](const at::Tensor& x) { return repeated(rows.Own(x)); };
  const auto [frames, mask] = truth.Backbone();
  const at::Tensor losses =
      Fape(predicted.backbones.Map(by_layer), {frames.Map(own), own(mask)}, repeated(mask.sum(1)),
           by_layer(rows.All(predicted.backbones.translation)),
           {repeated(frames.translation), repeated(mask)},
           clamps ? kFapeClamp : std::numeric_limits<double>::infinity());
  return losses.view({mask.size(0), layers}).mean(1);
}

at::Tensor SideChainFape(const Structure& predicted, const Conformation& truth,
                         const ResidueRows& rows) {
  const ResidueTables& tables = ResidueTables::Get();
  const at::Tensor atoms = rows.All(predicted.conformation.atoms);
  const auto look_up = [&](const at::Tensor& table) {
    return LookUp(table, truth.residues, atoms);
  };
  const Conformation known{truth.residues, truth.atoms, truth.mask * look_up(tables.has_atom)};
  const at::Tensor swaps =
      rows.All(PrefersSwap(atoms, known, rows).to(atoms.dtype())).gt(0).unsqueeze(-1);

  const at::Tensor swapped = look_up(tables.swapped);
  const at::Tensor naming = at::where(swaps, swapped, at::arange(kAtoms, swapped.options()));
  const auto [frames, frame_mask] = known.Groups();
  // Half a turn about x negates the y and z axes.
  const at::Tensor signs = look_up(tables.chi_sign).masked_fill(~swaps, 1);
  frames.rotation.slice(2, kRigidGroups - kChiAngles)
      .slice(-1, 1)
      .mul_(signs.unsqueeze(-1).unsqueeze(-1));

  const auto flat = [](const at::Tensor& x) { return x.flatten(1, 2); };
  const auto own = [&](const at::Tensor& x) { return flat(rows.Own(x)); };
  return Fape(predicted.groups.Map(flat), {frames.Map(own), own(frame_mask)},
              flat(frame_mask).sum(1), flat(atoms),
              {flat(TakeAtoms(known.atoms, naming)), flat(known.mask.gather(-1, naming))},
              kFapeClamp);
}

at::Tensor TorsionLoss(const Structure& predicted, const Conformation& truth,
                       const at::Tensor& residue_mask, const ResidueRows& rows) {
  constexpr double kChiWeight = 0.5;
  constexpr double kLengthWeight = 0.01;
  const auto chis = [](const at::Tensor& x, int64_t dim) {
    return x.slice(dim, kTorsions - kChiAngles);
  };
  // `values` are of this rank's residues, and `mask` is of all.
  const auto mean = [&](const at::Tensor& values, const at::Tensor& mask) {
    return (values * rows.Own(mask)).flatten(1).sum(1) / mask.flatten(1).sum(1).clamp_min(1);
  };
  const auto [angles, mask] = truth.Torsions();
  const at::Tensor wanted = rows.Own(chis(angles, 2)).unsqueeze(2);
  const at::Tensor signs = LookUp(ResidueTables::Get().chi_sign, rows.Own(truth.residues), angles);
  const auto error = [&](const at::Tensor& to) {
    return (chis(predicted.torsions, 3) - to).square().sum(-1);
  };
  const at::Tensor errors = error(wanted).minimum(error(wanted * signs.unsqueeze(2).unsqueeze(-1)));
  const at::Tensor lengths = (Lengths(predicted.raw_torsions, 1e-6) - 1).abs();
  const at::Tensor has_atoms = truth.mask.flatten(1).amax(1, /*keepdim=*/true);
  return kChiWeight * mean(errors.mean(2), chis(mask, 2)) +
         kLengthWeight * mean(lengths.flatten(2).mean(2), residue_mask * has_atoms);
}

}  // namespace tessera
