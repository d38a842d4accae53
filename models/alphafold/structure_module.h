// AlphaFold2's structure module, under OpenFold's names. It starts with every residue's frame at
// the origin, and moves the frames in each layer.
#pragma once

#include <memory>
#include <vector>

#include "models/alphafold/options.h"
#include "models/alphafold/point_attention.h"
#include "models/alphafold/residue_rows.h"
#include "models/alphafold/residues.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/model.h"

namespace tessera {

// All of it is for this rank's residues, [batch, own residues, ...], and in ångströms.
struct Structure {
  at::Tensor single;        // After the last layer.
  Frames backbones;         // [..., layers]
  at::Tensor raw_torsions;  // [..., layers, 7, 2], before they are scaled to a length of 1.
  at::Tensor torsions;
  Frames backbone;  // These three are of the last layer.
  Frames groups;    // [..., 6]
  Conformation conformation;
};

class StructureModule : public ShardedModule {
 public:
  StructureModule(const AlphaFoldOptions& options, const ModelLayout& layout);

  // `single` and `pair` have this rank's rows, in any dtype. In a pass that is not the last, the
  // result has only the last layer.
  Structure forward(const at::Tensor& single, const at::Tensor& pair, const ResidueRows& rows,
                    const MicroBatch& batch) const;

  bool needs_float32() const override { return true; }

 private:
  at::Tensor RawTorsions(const at::Tensor& singles, const at::Tensor& initial,
                         const Sharding& held) const;

  StructureOptions options_;
  Group axial_;
  std::shared_ptr<LayerNorm> single_norm_;
  std::shared_ptr<LayerNorm> pair_norm_;
  std::shared_ptr<Linear> input_;
  std::shared_ptr<PointAttention> attention_;
  std::shared_ptr<LayerNorm> attention_norm_;
  std::vector<std::shared_ptr<Linear>> transition_;
  std::shared_ptr<LayerNorm> transition_norm_;
  std::shared_ptr<Linear> update_;
  std::shared_ptr<Linear> angles_of_single_;
  std::shared_ptr<Linear> angles_of_initial_;
  std::vector<std::shared_ptr<Linear>> angle_layers_;  // Two for each residual block.
  std::shared_ptr<Linear> angles_;
};

}  // namespace tessera
