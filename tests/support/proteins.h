// Tiny proteins of different shapes, and a tiny AlphaFold.
#pragma once

#include "trainer/data/protein/proteins.h"
#include "trainer/data/protein/synthetic.h"

namespace tessera {

// No size divides evenly, and every weight has a gradient.
// If it were narrower, its norms would amplify rounding, and all of a layer's ReLUs could be off.
inline constexpr const char* kTinyAlphaFold = R"pb(
  model {
    alphafold {
      evoformer {
        blocks: 1
        msa_dim: 10
        pair_dim: 11
        single_dim: 9
        msa_heads: 2
        msa_head_dim: 3
        pair_heads: 2
        pair_head_dim: 2
        multiplication_dim: 7
        outer_product_dim: 2
        transition_factor: 1
      }
      extra_msa { blocks: 1 dim: 13 heads: 2 head_dim: 3 }
      template_stack { blocks: 1 dim: 11 heads: 2 head_dim: 2 transition_factor: 1 }
      structure {
        layers: 2
        heads: 3
        head_dim: 2
        query_points: 2
        value_points: 3
        angle_dim: 19
        dropout: 0.2
      }
      plddt_dim: 5
      recycles: 2
      zero_init: false
      unclamped_share: 0.5
      violation_weight: 0.1
    }
  }
  data {
    sequence_length: 7
    global_batch_size: 3
    alignments {
      sequences: 3
      extra_sequences: 5
      max_templates: 2
      deleted_blocks: 1
      hidden_fraction: 0.4
    }
  }
)pb";

// One is cropped, one is padded both ways and has no templates, and one has no structure.
inline Proteins ThreeProteins(const ReadOptions& options = {}) {
  Protein large = SyntheticProtein(/*held_out=*/false, options).readers[0]().value();
  Protein small{{large.alignment.begin(), large.alignment.begin() + 3}, large.structure};
  small.structure.positions.resize(4);
  small.structure.positions[1].reset();
  if (options.all_atoms) {
    small.structure.residues.resize(4);
    small.structure.atoms = large.structure.atoms.slice(0, 0, 4).clone();
    small.structure.atoms[1] = NAN;
  }
  for (AlignedRow& row : small.alignment) {
    row.residues.resize(4);
    row.insertions = {{1, 2}, {3, 7}};
  }
  return {{[=] { return large; }, [=] { return small; },
           [=] { return Protein{large.alignment, {}, large.templates}; }}};
}

}  // namespace tessera
