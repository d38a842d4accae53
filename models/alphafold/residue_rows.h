// How AlphaFold divides the residues among ranks after the trunk: each rank has those whose rows of
// the pair representation it holds.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

#include "autograd/redistribute.h"
#include "models/layers/grid.h"
#include "parallel/range.h"
#include "parallel/sharding.h"

namespace tessera {

class ResidueRows {
 public:
  explicit ResidueRows(Sharding pair) : pair_(std::move(pair)) {}

  const Sharding& pair() const { return pair_; }
  Range range() const { return pair_.LocalBox().ranges[kRowDim]; }

  // The sharding of a tensor whose dim 1 is the residues, given this rank's part of it.
  Sharding Of(const at::Tensor& own) const {
    return Sharding(Resized(own.sizes(), kRowDim, pair_.whole_shape()[kRowDim]), pair_.axes());
  }

  // This rank's residues of a tensor that has all, and no gradient.
  at::Tensor Own(const at::Tensor& all) const { return grid::OwnRows(all, pair_); }

  // All-gathers the residues, for ranks that go on to do different work with them.
  at::Tensor All(const at::Tensor& own) const {
    const Sharding held = Of(own);
    return Redistribute(own, held, held.Unsplit(kRowDim, Placement::Copied()));
  }

  // The sum over all ranks' residues, from the sums over each rank's own.
  at::Tensor Sum(const at::Tensor& own) const { return grid::SumOverShards(own, pair_); }

 private:
  Sharding pair_;
};

}  // namespace tessera
