// Embeds templates, the known structures of related proteins, under OpenFold's names. Their torsion
// angles become more rows of the MSA, and their distances update the pair representation.
#pragma once

#include <memory>
#include <vector>

#include "models/alphafold/options.h"
#include "models/evoformer/pair_stack.h"
#include "models/layers/linear.h"
#include "models/layers/norm.h"
#include "models/model.h"
#include "parallel/range.h"

namespace tessera {

// For each distance between this rank's `own` points [batch, rows, 3] and `all` [batch, R, 3], a
// one-hot bin. There are `bins` from `first` on, each of `width` but the last, which has no end.
at::Tensor DistanceFeatures(const at::Tensor& own, const at::Tensor& all, double first,
                            double width, int64_t bins, at::ScalarType dtype);

class TemplateEmbedder : public ShardedModule {
 public:
  TemplateEmbedder(const AlphaFoldOptions& options, const ModelLayout& layout);

  // The mask of the templates' rows of the MSA, [batch, T, R].
  static at::Tensor RowMask(const Batch& batch);

  // The MSA's rows for `some` of the templates, and the parameters that it takes to compute them.
  at::Tensor Rows(const Batch& batch, Range some, const Sharding& msa_held) const;
  std::vector<at::Tensor> ParametersOfRows() const;

  // The stages that update the second activation, which is the pair representation.
  std::vector<Stage> Stages() const;

  // The multiply-adds of the blocks for one template.
  double MultiplyAdds(int64_t residues) const;

 private:
  // The templates are samples of their own here: [batch * T, R, R, dim].
  at::Tensor EmbedPairs(const Batch& batch) const;
  at::Tensor Update(const PairStack& block, const at::Tensor& templates, MicroBatch batch) const;
  at::Tensor Attend(const at::Tensor& pair, const at::Tensor& templates, const Batch& batch) const;

  TemplateOptions options_;
  PairStackOptions block_options_;
  ModelLayout layout_;
  std::shared_ptr<Linear> angles_in_;
  std::shared_ptr<Linear> angles_out_;
  std::shared_ptr<Linear> pairs_;
  std::vector<std::shared_ptr<PairStack>> blocks_;
  std::shared_ptr<LayerNorm> norm_;
  std::shared_ptr<Module> attention_;
  std::shared_ptr<Linear> query_;
  std::shared_ptr<Linear> key_;
  std::shared_ptr<Linear> value_;
  std::shared_ptr<Linear> output_;
};

}  // namespace tessera
