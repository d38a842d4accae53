// Invariant point attention: attention among residues whose queries, keys and values include points
// in the residues' frames, so that moving the whole protein changes nothing.
#pragma once

#include <memory>

#include "models/alphafold/frames.h"
#include "models/alphafold/options.h"
#include "models/alphafold/residue_rows.h"
#include "models/layers/linear.h"
#include "models/sharded_module.h"

namespace tessera {

// Each rank has the queries of its own residues, and all-gathers the keys and values.
class PointAttention : public ShardedModule {
 public:
  PointAttention(const AlphaFoldOptions& options, Kernels kernels);

  // What the logits take from the pair representation and the mask [batch, R]. It is
  // [batch, heads, own residues, R], and the same in every layer.
  at::Tensor BiasOf(const at::Tensor& pair, const at::Tensor& mask, const ResidueRows& rows) const;

  // `single` and the result are [batch, own residues, single_dim]. The frames are in nanometres.
  at::Tensor forward(const at::Tensor& single, const Frames& frames, const at::Tensor& pair,
                     const at::Tensor& bias, const ResidueRows& rows) const;

 private:
  StructureOptions options_;
  Kernels kernels_;
  at::Tensor head_weights_;  // Their softplus scales each head's distances.
  std::shared_ptr<Linear> queries_;
  std::shared_ptr<Linear> query_points_;
  std::shared_ptr<Linear> keys_and_values_;
  std::shared_ptr<Linear> key_and_value_points_;
  std::shared_ptr<Linear> bias_;
  std::shared_ptr<Linear> output_;
};

}  // namespace tessera
