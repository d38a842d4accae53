// The sizes of an Evoformer, by default AlphaFold2's. configs/config.proto describes each field.
#pragma once

#include <cstdint>

#include "absl/status/status.h"

namespace tessera {

struct EvoformerOptions {
  // Validates the options. Errors name the fields as the trainer's config does.
  absl::Status Check(int tensor_degree) const;

  int64_t blocks = 48;
  int64_t msa_dim = 256;
  int64_t pair_dim = 128;
  int64_t single_dim = 384;
  int64_t msa_heads = 8;
  int64_t msa_head_dim = 32;
  int64_t pair_heads = 4;
  int64_t pair_head_dim = 32;
  int64_t multiplication_dim = 128;
  int64_t outer_product_dim = 32;
  int64_t transition_factor = 4;
  double msa_dropout = 0.15;
  double pair_dropout = 0.25;
  double masked_msa_weight = 1;
  double distogram_weight = 1;

  // Names each field, so that the trainer can read it from a config.
  void ForEachField(const auto& visit) {
    visit("blocks", blocks);
    visit("msa_dim", msa_dim);
    visit("pair_dim", pair_dim);
    visit("single_dim", single_dim);
    visit("msa_heads", msa_heads);
    visit("msa_head_dim", msa_head_dim);
    visit("pair_heads", pair_heads);
    visit("pair_head_dim", pair_head_dim);
    visit("multiplication_dim", multiplication_dim);
    visit("outer_product_dim", outer_product_dim);
    visit("transition_factor", transition_factor);
    visit("msa_dropout", msa_dropout);
    visit("pair_dropout", pair_dropout);
    visit("masked_msa_weight", masked_msa_weight);
    visit("distogram_weight", distogram_weight);
  }
};

}  // namespace tessera
