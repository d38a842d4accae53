// The five updates of a pair representation by itself: two triangle multiplications, two triangle
// attentions and a transition. They end each Evoformer block, and are all of a template block.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "models/layers/transition.h"
#include "models/layers/triangle.h"
#include "models/model.h"

namespace tessera {

// A residual stream that defers adding each update, so that the next norm can fuse the addition.
class GridResidual {
 public:
  GridResidual(at::Tensor x, Sharding held) : x_(std::move(x)), held_(std::move(held)) {}

  const Sharding& held() const { return held_; }
  // The sharding by columns of a stream that is sharded by rows.
  Sharding ByColumns() const;

  void Add(const at::Tensor& update);
  const at::Tensor& Sum();
  // Returns the norm of the stream, sharded as the stream is, or as `to`.
  at::Tensor Normed(const LayerNorm& norm, const std::optional<Sharding>& to = {});
  void MoveTo(const Sharding& to);

 private:
  at::Tensor x_;
  at::Tensor update_;
  Sharding held_;
};

struct PairStackOptions {
  // The multiply-adds of a forward pass over one sample.
  double MultiplyAdds(int64_t residues) const;

  AxialAttentionSizes attention;
  int64_t multiplication_dim = 0;
  int64_t transition_factor = 0;
  double dropout = 0;
  bool attends_first = false;  // Whether the attentions come before the multiplications.
};

class PairStack : public ShardedModule {
 public:
  // `path` is the name of its block in the model, which seeds its dropout masks.
  PairStack(std::string path, const PairStackOptions& options, const ModelLayout& layout);

  const std::string& path() const { return path_; }

  // `pair` is sharded by rows, before and after. `batch` is used only for dropout.
  void Update(GridResidual& pair, const at::Tensor& mask, const MicroBatch& batch) const;

 private:
  std::string path_;
  PairStackOptions options_;
  std::shared_ptr<TriangleMultiplication> outgoing_;
  std::shared_ptr<TriangleMultiplication> incoming_;
  std::shared_ptr<TriangleAttention> starting_;
  std::shared_ptr<TriangleAttention> ending_;
  std::shared_ptr<Transition> transition_;
};

}  // namespace tessera
