#include "models/alphafold/scores.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "models/alphafold/frames.h"

namespace tessera {
namespace {

// The squared distances, [fits, count], after each weighted least-squares fit (Kabsch's).
at::Tensor ErrorsAfterFits(const at::Tensor& a, const at::Tensor& b, const at::Tensor& weights) {
  const at::Tensor shares = weights / weights.sum(1, /*keepdim=*/true);
  const auto centred = [&](const at::Tensor& x) { return x - shares.mm(x).unsqueeze(1); };
  const at::Tensor from = centred(a);
  const at::Tensor to = centred(b);
  const auto [u, values, v] = at::linalg_svd((from * shares.unsqueeze(2)).mT().bmm(to));
  u.select(2, 2).mul_(u.bmm(v).det().sign().unsqueeze(1));  // A mirror image is no fit.
  return (from.bmm(u.bmm(v)) - to).square().sum(2);
}

// The whole chain first, and then overlapping fragments of a half, a quarter and so on.
at::Tensor Fragments(int64_t count) {
  constexpr int64_t kShortest = 4;
  constexpr int64_t kLevels = 6;
  const at::Tensor index = at::arange(count);
  std::vector<at::Tensor> masks = {at::ones({count}, at::kBool)};
  for (int64_t level = 1; level <= kLevels && count >> level >= kShortest; ++level) {
    const int64_t length = count >> level;
    for (int64_t start = 0; start + length <= count; start += length / 2) {
      masks.push_back(index.ge(start) & index.lt(start + length));
    }
  }
  return at::stack(masks).to(at::kDouble);
}

}  // namespace

LddtChecks CheckDistances(const at::Tensor& predicted, const at::Tensor& truth,
                          const at::Tensor& mask, const ResidueRows& rows) {
  constexpr double kReach = 15;
  const auto distances = [&](const at::Tensor& x) {
    return SquaredDistances(rows.Own(x), x).sqrt_();
  };
  const at::Tensor wanted = distances(truth);
  const at::Tensor errors = distances(predicted).sub_(wanted).abs_();
  const at::Tensor index = at::arange(mask.size(1), mask.options().dtype(at::kLong));
  const at::Tensor pairs = rows.Own(grid::PairMask(mask.gt(0))) & wanted.lt(kReach) &
                           index.ne(rows.Own(index.view({1, -1, 1})));
  LddtChecks checks{.made = 4 * pairs.sum(2, /*keepdim=*/false, at::kDouble)};
  checks.passed = at::zeros_like(checks.made);
  for (const double tolerance : {0.5, 1.0, 2.0, 4.0}) {
    checks.passed.add_((pairs & errors.lt(tolerance)).sum(2));
  }
  return checks;
}

at::Tensor TmScale(const at::Tensor& residues) {
  return 1.24 * (residues.clamp_min(19) - 15).pow(1.0 / 3) - 1.8;
}

// Fitting with the squares of the residues' scores as weights never lowers the TM-score. So each
// fragment's fit climbs to a local maximum.
Superposed Superpose(const at::Tensor& predicted, const at::Tensor& truth) {
  constexpr int kIterations = 20;
  constexpr double kMinScale = 0.5;  // As in the TM-score program.
  const at::Tensor a = predicted.detach().to(at::kCPU, at::kDouble);
  const at::Tensor b = truth.to(at::kCPU, at::kDouble);
  if (!a.isfinite().all().item<bool>()) return {NAN, NAN};
  const double scale =
      std::max(TmScale(at::scalar_tensor(a.size(0), at::kDouble)).item<double>(), kMinScale);
  Superposed best;
  at::Tensor weights = Fragments(a.size(0));
  for (int i = 0; i < kIterations; ++i) {
    const at::Tensor errors = ErrorsAfterFits(a, b, weights);
    if (i == 0) best.rmsd = errors[0].mean().sqrt().item<double>();
    const at::Tensor scores = (1 + errors / (scale * scale)).reciprocal();
    best.tm_score = scores.mean(1).max().item<double>();
    weights = scores.square();
  }
  return best;
}

}  // namespace tessera
