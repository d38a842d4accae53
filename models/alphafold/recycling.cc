#include "models/alphafold/recycling.h"

#include <ATen/ATen.h>

#include "models/alphafold/templates.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

constexpr int64_t kRecycledBins = 15;

}  // namespace

RecyclingEmbedder::RecyclingEmbedder(const EvoformerOptions& options, Kernels kernels)
    : distances_(register_module(
          "linear", std::make_shared<Linear>(kRecycledBins, options.pair_dim,
                                             grid::ProjectionOptions(kRecycledBins, kernels)))),
      msa_norm_(
          register_module("layer_norm_m", std::make_shared<LayerNorm>(options.msa_dim, kernels))),
      pair_norm_(register_module("layer_norm_z",
                                 std::make_shared<LayerNorm>(options.pair_dim, kernels))) {}

MsaAndPair RecyclingEmbedder::forward(const MsaAndPair& x, std::vector<at::Tensor> recycled,
                                      const Sharding& msa_held, const Sharding& pair_held) const {
  const at::Tensor first = FirstRow(x.msa, msa_held);
  if (recycled.empty()) {
    recycled = {at::zeros_like(first), at::zeros_like(x.pair),
                at::zeros({x.pair.size(0), x.pair.size(kColumnDim), 3}, x.pair.options())};
  }
  const at::Tensor& points = recycled[2];
  const at::Tensor bins = DistanceFeatures(grid::OwnRows(points, pair_held), points, 3.25, 1.25,
                                           kRecycledBins, x.pair.scalar_type());
  return {
      at::cat({first + msa_norm_->forward(recycled[0], msa_held.Resized(kRowDim, 1)),
               x.msa.slice(kRowDim, first.size(kRowDim))},
              kRowDim),
      x.pair + distances_->forward(bins, pair_held) + pair_norm_->forward(recycled[1], pair_held)};
}

at::Tensor FirstRow(const at::Tensor& msa, const Sharding& held) {
  return msa.narrow(kRowDim, 0, held.Resized(kRowDim, 1).LocalShape()[kRowDim]);
}

}  // namespace tessera
