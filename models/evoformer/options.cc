#include "models/evoformer/options.h"

#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "parallel/layout.h"
#include "parallel/status.h"

namespace tessera {

absl::Status EvoformerOptions::Check(int tensor_degree) const {
  // Far beyond any model.
  constexpr int64_t kMostFeatures = 1 << 16;
  constexpr int64_t kMostParts = 1 << 10;
  for (const auto& [field, value, most] :
       {std::tuple{"blocks", blocks, kMostParts},
        {"msa_dim", msa_dim, kMostFeatures},
        {"pair_dim", pair_dim, kMostFeatures},
        {"single_dim", single_dim, kMostFeatures},
        {"msa_heads", msa_heads, kMostParts},
        {"msa_head_dim", msa_head_dim, kMostParts},
        {"pair_heads", pair_heads, kMostParts},
        {"pair_head_dim", pair_head_dim, kMostParts},
        {"multiplication_dim", multiplication_dim, kMostFeatures},
        {"outer_product_dim", outer_product_dim, kMostParts},
        {"transition_factor", transition_factor, kMostParts}}) {
    if (value < 1 || value > most) {
      return BadInput("evoformer.", field, " is ", value, ", but must be from 1 to ", most, ".");
    }
  }
  for (const auto& [field, value] :
       {std::pair{"msa_dropout", msa_dropout}, {"pair_dropout", pair_dropout}}) {
    if (std::isnan(value) || value < 0 || value >= 1) {
      return BadInput("evoformer.", field, " is ", value, ", but must be at least 0 and below 1.");
    }
  }
  for (const auto& [field, value] : {std::pair{"masked_msa_weight", masked_msa_weight},
                                     {"distogram_weight", distogram_weight}}) {
    if (!std::isfinite(value) || value < 0) {
      return BadInput("evoformer.", field, " is ", value, ", but must be a number of 0 or more.");
    }
  }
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
