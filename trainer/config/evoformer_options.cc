#include "trainer/config/evoformer_options.h"

namespace tessera {

EvoformerOptions EvoformerOptionsFrom(const config::Evoformer& evoformer) {
  return {.blocks = evoformer.blocks(),
          .msa_dim = evoformer.msa_dim(),
          .pair_dim = evoformer.pair_dim(),
          .single_dim = evoformer.single_dim(),
          .msa_heads = evoformer.msa_heads(),
          .msa_head_dim = evoformer.msa_head_dim(),
          .pair_heads = evoformer.pair_heads(),
          .pair_head_dim = evoformer.pair_head_dim(),
          .multiplication_dim = evoformer.multiplication_dim(),
          .outer_product_dim = evoformer.outer_product_dim(),
          .transition_factor = evoformer.transition_factor(),
          .msa_dropout = evoformer.msa_dropout(),
          .pair_dropout = evoformer.pair_dropout(),
          .masked_msa_weight = evoformer.masked_msa_weight(),
          .distogram_weight = evoformer.distogram_weight()};
}

}  // namespace tessera
