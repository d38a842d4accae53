// The two heads that train the trunk: masked-MSA prediction and the distogram.
#pragma once

#include <cstdint>
#include <memory>

#include "models/evoformer/block.h"
#include "models/evoformer/options.h"
#include "models/layers/linear.h"
#include "models/model.h"

namespace tessera {

class EvoformerHeads : public ShardedModule {
 public:
  // The names of the loss terms.
  static constexpr const char* kMaskedMsa = "masked_msa";
  static constexpr const char* kDistogram = "distogram";

  // What a loss sum adds up: each target's loss, or each sample's mean over its targets.
  enum class Sum : uint8_t { kOfTargets, kOfSamples };

  EvoformerHeads(const EvoformerOptions& options, Kernels kernels, Sum sum = Sum::kOfTargets);

  // Returns both loss sums, without gathering the grids. If the batch wants pictures, it also
  // returns "contacts", the contact map of the first sample.
  Stage::Output forward(const MsaAndPair& x, const Sharding& msa_held, const Sharding& pair_held,
                        const MicroBatch& batch) const;

 protected:
  // Adds a head that is one linear layer.
  std::shared_ptr<Linear> AddHead(const char* name, int64_t in, int64_t classes);

 private:
  at::Tensor LossSum(const at::Tensor& logits, const at::Tensor& targets,
                     const Sharding& held) const;

  Kernels kernels_;
  Sum sum_;
  std::shared_ptr<Linear> masked_msa_;
  std::shared_ptr<Linear> distogram_;
};

}  // namespace tessera
