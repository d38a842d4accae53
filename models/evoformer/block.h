// One block of the Evoformer, on the schedule of Dynamic Axial Parallelism: 6 gathers and 6
// transposes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "models/evoformer/options.h"
#include "models/layers/axial_attention.h"
#include "models/layers/outer_product_mean.h"
#include "models/layers/transition.h"
#include "models/layers/triangle.h"
#include "models/model.h"

namespace tessera {

// Activations are [batch, S, R, msa_dim] and [batch, R, R, pair_dim]. Masks lack the last dim.
struct MsaAndPair {
  at::Tensor msa;
  at::Tensor pair;
};

// How a grid with this mask is held between blocks: the axial group splits its rows, and with
// sequence parallelism the tensor group splits them again.
Sharding HeldByRows(const ModelLayout& layout, const at::Tensor& mask, int64_t channels);

class EvoformerBlock : public ShardedModule {
 public:
  // `path` is its name in the model, from which its dropout masks are drawn.
  EvoformerBlock(std::string path, const EvoformerOptions& options, const ModelLayout& layout);

  const std::string& path() const { return path_; }

  // The activations are HeldByRows, and the masks whole. Of `batch` it takes only what dropout
  // needs.
  MsaAndPair forward(MsaAndPair x, const MsaAndPair& masks, const MicroBatch& batch) const;

 private:
  class Residual;

  void UpdatePair(Residual& pair, const at::Tensor& mask, const MicroBatch& batch) const;
  at::Tensor Drop(const at::Tensor& update, const Sharding& held, int64_t shared_dim,
                  double probability, const char* site, const MicroBatch& batch) const;

  std::string path_;
  EvoformerOptions options_;
  ModelLayout layout_;
  std::shared_ptr<LayerNorm> row_norm_;
  std::shared_ptr<LayerNorm> row_bias_norm_;
  std::shared_ptr<Linear> row_bias_;
  std::shared_ptr<AxialAttention> row_attention_;
  std::shared_ptr<LayerNorm> column_norm_;
  std::shared_ptr<AxialAttention> column_attention_;
  std::shared_ptr<Transition> msa_transition_;
  std::shared_ptr<OuterProductMean> outer_product_;
  std::shared_ptr<TriangleMultiplication> outgoing_;
  std::shared_ptr<TriangleMultiplication> incoming_;
  std::shared_ptr<TriangleAttention> starting_;
  std::shared_ptr<TriangleAttention> ending_;
  std::shared_ptr<Transition> pair_transition_;
};

}  // namespace tessera
