#include "models/alphafold/scores.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>

namespace tessera {
namespace {

at::Tensor Helix(int64_t residues) {
  const at::Tensor turn = at::arange(residues, at::kDouble);
  return at::stack({2.3 * (1.745 * turn).cos(), 2.3 * (1.745 * turn).sin(), 1.5 * turn}, 1);
}

TEST(ScoresTest, AMovedCopyIsPerfectAndAMirrorImageIsNot) {
  const at::Tensor truth = Helix(40);
  const Superposed moved = Superpose(truth.roll(1, 1) + 7, truth);
  EXPECT_NEAR(moved.tm_score, 1, 1e-9);
  EXPECT_NEAR(moved.rmsd, 0, 1e-6);
  EXPECT_GT(Superpose(-truth, truth).rmsd, 2);
  EXPECT_NEAR(Superpose(truth.slice(0, 0, 1) + 1, truth.slice(0, 0, 1)).tm_score, 1, 1e-9);
}

TEST(ScoresTest, TheTmScoreSuperposesThePartThatIsRight) {
  const at::Tensor truth = Helix(40);
  const at::Tensor predicted = truth.clone();
  predicted.slice(0, 30).select(1, 0) += 50;
  const double scale = 1.24 * std::cbrt(40 - 15) - 1.8;
  EXPECT_NEAR(Superpose(predicted, truth).tm_score, 0.75 + 0.25 / (1 + std::pow(50 / scale, 2)),
              1e-4);
}

}  // namespace
}  // namespace tessera
