// One Evoformer block, with the communication schedule of Dynamic Axial Parallelism: 6 all-gathers
// and 6 all-to-alls.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "models/evoformer/options.h"
#include "models/evoformer/pair_stack.h"
#include "models/layers/axial_attention.h"
#include "models/layers/global_attention.h"
#include "models/layers/outer_product_mean.h"
#include "models/layers/transition.h"
#include "models/model.h"

namespace tessera {

// Activations are [batch, S, R, msa_dim] and [batch, R, R, pair_dim], for S sequences of R
// residues. Masks lack the last dim.
struct MsaAndPair {
  at::Tensor msa;
  at::Tensor pair;
};

// The sharding, between blocks, of a grid with this mask: the axial group shards its rows, and with
// sequence parallelism the tensor group shards them again.
Sharding ShardedByRows(const ModelLayout& layout, const at::Tensor& mask, int64_t channels);

class EvoformerBlock : public ShardedModule {
 public:
  // The attention within the MSA's columns. AlphaFold2's extra MSA has the global kind.
  enum class Columns : uint8_t { kFull, kGlobal };

  // `path` is the block's name in the model, which seeds its dropout masks.
  EvoformerBlock(std::string path, const EvoformerOptions& options, const ModelLayout& layout,
                 Columns columns = Columns::kFull);

  const std::string& path() const { return path_; }

  // The activations are sharded as ShardedByRows says, and the masks are unsharded. `batch` is used
  // only for dropout.
  MsaAndPair forward(MsaAndPair x, const MsaAndPair& masks, const MicroBatch& batch) const;

  // The multiply-adds of a forward pass over one sample.
  double MultiplyAdds(int64_t sequences, int64_t residues) const;

 private:
  std::string path_;
  EvoformerOptions options_;
  ModelLayout layout_;
  std::shared_ptr<LayerNorm> row_norm_;
  std::shared_ptr<LayerNorm> row_bias_norm_;
  std::shared_ptr<Linear> row_bias_;
  std::shared_ptr<AxialAttention> row_attention_;
  std::shared_ptr<LayerNorm> column_norm_;
  std::shared_ptr<AxialAttention> column_attention_;  // One of these two is null.
  std::shared_ptr<GlobalAttention> global_attention_;
  std::shared_ptr<Transition> msa_transition_;
  std::shared_ptr<OuterProductMean> outer_product_;
  std::shared_ptr<PairStack> pair_stack_;
};

// The block as a model's stage. It updates the first two activations, and hands on any others.
Stage StageOf(const std::shared_ptr<EvoformerBlock>& block,
              const std::function<MsaAndPair(const MicroBatch&)>& masks_of);

}  // namespace tessera
