#include "models/evoformer/stack.h"

#include "absl/strings/str_cat.h"
#include "autograd/redistribute.h"
#include "models/layers/grid.h"

namespace tessera {
namespace {

Sharding Replicated(const Sharding& by_rows) {
  return by_rows.Unsplit(kRowDim, Placement::Replicated());
}

}  // namespace

EvoformerStack::EvoformerStack(const EvoformerOptions& options, const ModelLayout& layout)
    : layout_(layout) {
  const absl::Status sound = options.Check(layout.tensor.size());
  TORCH_CHECK(sound.ok(), sound.message());
  const auto list = register_module("blocks", std::make_shared<Module>());
  for (int64_t i = 0; i < options.blocks; ++i) {
    blocks_.push_back(list->register_module(
        absl::StrCat(i),
        std::make_shared<EvoformerBlock>(absl::StrCat("evoformer.blocks.", i), options, layout)));
  }
  single_ = register_module(
      "linear", std::make_shared<Linear>(options.msa_dim, options.single_dim,
                                         grid::ProjectionOptions(options.msa_dim, layout.kernels)));
}

EvoformerStack::Output EvoformerStack::forward(const MsaAndPair& inputs, const MsaAndPair& masks,
                                               const MicroBatch& batch) const {
  const Sharding msa = ShardedByRows(layout_, masks.msa, inputs.msa.size(-1));
  const Sharding pair = ShardedByRows(layout_, masks.pair, inputs.pair.size(-1));
  MsaAndPair x{Redistribute(inputs.msa, Replicated(msa), msa),
               Redistribute(inputs.pair, Replicated(pair), pair)};
  for (const auto& block : blocks_) x = block->forward(x, masks, batch);
  x = {Redistribute(x.msa, msa, Replicated(msa)), Redistribute(x.pair, pair, Replicated(pair))};
  return {x.msa, x.pair, single_->forward(x.msa.select(kRowDim, 0), Replicated(msa))};
}

}  // namespace tessera
