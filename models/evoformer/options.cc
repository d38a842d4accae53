#include "models/evoformer/options.h"

#include <numeric>
#include <utility>

#include "parallel/bounds.h"
#include "parallel/status.h"

namespace tessera {

absl::Status EvoformerOptions::Check(int tensor_degree) const {
  // Far beyond any model.
  constexpr int64_t kMaxFeatures = 1 << 16;
  constexpr int64_t kMaxParts = 1 << 10;
  TESSERA_RETURN_IF_ERROR(CheckBounds({
      {"evoformer.blocks", blocks, 1, kMaxParts},
      {"evoformer.msa_dim", msa_dim, 1, kMaxFeatures},
      {"evoformer.pair_dim", pair_dim, 1, kMaxFeatures},
      {"evoformer.single_dim", single_dim, 1, kMaxFeatures},
      {"evoformer.msa_heads", msa_heads, 1, kMaxParts},
      {"evoformer.msa_head_dim", msa_head_dim, 1, kMaxParts},
      {"evoformer.pair_heads", pair_heads, 1, kMaxParts},
      {"evoformer.pair_head_dim", pair_head_dim, 1, kMaxParts},
      {"evoformer.multiplication_dim", multiplication_dim, 1, kMaxFeatures},
      {"evoformer.outer_product_dim", outer_product_dim, 1, kMaxParts},
      {"evoformer.transition_factor", transition_factor, 1, kMaxParts},
  }));
  TESSERA_RETURN_IF_ERROR(CheckFractions(
      {{"evoformer.msa_dropout", msa_dropout}, {"evoformer.pair_dropout", pair_dropout}}));
  TESSERA_RETURN_IF_ERROR(CheckNotNegative({{"evoformer.masked_msa_weight", masked_msa_weight},
                                            {"evoformer.distogram_weight", distogram_weight}}));
  for (const auto& [field, heads] :
       {std::pair{"msa_heads", msa_heads}, {"pair_heads", pair_heads}}) {
    if (heads % tensor_degree == 0) continue;
    return BadInput("tensor.degree is ", tensor_degree, ", but evoformer.", field, " (", heads,
                    ") is not a multiple of it.\nUse a degree of ",
                    ListDivisors(std::gcd(msa_heads, pair_heads)),
                    ". axial.degree need divide nothing.");
  }
  return absl::OkStatus();
}

}  // namespace tessera
