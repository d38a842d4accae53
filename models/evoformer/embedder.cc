#include "models/evoformer/embedder.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <numbers>

#include "models/evoformer/features.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

// A flag for the start of a domain, which is never set, and then the residue.
constexpr int64_t kQueryFeatures = 1 + kUnknownResidue + 1;
constexpr int64_t kMsaFeatures = kSequenceFeatures + kMsaClasses + 1;
constexpr int64_t kFarthestOffset = 32;
constexpr int64_t kOffsets = 2 * kFarthestOffset + 1;

at::Tensor Squashed(const at::Tensor& deletions, at::ScalarType dtype) {
  const at::Tensor count = deletions.unsqueeze(-1).to(at::toOpMathType(dtype));
  return ((count / 3).atan() * (2 / std::numbers::pi)).to(dtype);
}

}  // namespace

at::Tensor OneHot(const at::Tensor& ids, int64_t classes, at::ScalarType dtype) {
  return ids.unsqueeze(-1).eq(at::arange(classes, ids.options())).to(dtype);
}

at::Tensor SequenceFeatures(const at::Tensor& msa, const at::Tensor& deletions,
                            at::ScalarType dtype) {
  return at::cat({OneHot(msa, kMsaClasses, dtype), deletions.unsqueeze(-1).gt(0).to(dtype),
                  Squashed(deletions, dtype)},
                 -1);
}

InputEmbedder::InputEmbedder(const EvoformerOptions& options, Kernels kernels) {
  // The inputs are mostly one-hot, so the deviation ignores the fan-in. Three terms are summed.
  const LinearOptions start{.bias = true, .init_std = 0.5, .kernels = kernels};
  const auto add = [&](const char* name, int64_t in, int64_t out) {
    return register_module(name, std::make_shared<Linear>(in, out, start));
  };
  query_to_rows_ = add("linear_tf_z_i", kQueryFeatures, options.pair_dim);
  query_to_columns_ = add("linear_tf_z_j", kQueryFeatures, options.pair_dim);
  query_to_msa_ = add("linear_tf_m", kQueryFeatures, options.msa_dim);
  msa_ = add("linear_msa_m", kMsaFeatures, options.msa_dim);
  offsets_ = add("linear_relpos", kOffsets, options.pair_dim);
}

MsaAndPair InputEmbedder::forward(const at::Tensor& residues, const Clusters& own,
                                  const Sharding& msa_held, const Sharding& pair_held) const {
  const at::ScalarType dtype = msa_->weight().scalar_type();
  const at::Tensor query = OneHot(residues.clamp_max(kUnknownResidue) + 1, kQueryFeatures,
                                  dtype);  // [batch, R, features]
  at::Tensor msa =
      msa_->forward(at::cat({SequenceFeatures(own.msa, own.deletions, dtype), own.profile.to(dtype),
                             Squashed(own.mean_deletions, dtype)},
                            -1),
                    msa_held);
  msa = msa + query_to_msa_->forward(query, msa_held).unsqueeze(kRowDim);

  const at::Tensor index = at::arange(residues.size(1), residues.options());
  const at::Tensor offset = grid::OwnRows(index.view({1, -1, 1}), pair_held) - index;
  at::Tensor pair = offsets_->forward(
      OneHot(offset.clamp(-kFarthestOffset, kFarthestOffset) + kFarthestOffset, kOffsets, dtype),
      pair_held);
  pair = pair +
         query_to_rows_->forward(grid::OwnRows(query, pair_held), pair_held).unsqueeze(kColumnDim);
  return {msa, pair + query_to_columns_->forward(query, pair_held).unsqueeze(kRowDim)};
}

}  // namespace tessera
