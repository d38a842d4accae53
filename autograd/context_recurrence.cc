#include "autograd/context_recurrence.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "autograd/collectives.h"
#include "autograd/ops/ops.h"
#include "parallel/range.h"

namespace tessera {
namespace {

at::Tensor LastTokens(const at::Tensor& x, int64_t count) {
  return x.slice(1, std::max<int64_t>(0, x.size(1) - count));
}

}  // namespace

Tensors WithEdges(const Tensors& parts, int64_t edge, int64_t length, const Group& context,
                  at::Tensor* carried) {
  Tensors tails;
  std::vector<int64_t> widths;
  for (const at::Tensor& part : parts) {
    tails.push_back(LastTokens(part, edge));
    widths.push_back(part.size(2));
  }
  // Only the last part that has tokens may be shorter than the others. So the tails line up as the
  // SplitRanges of their total do, apart from the padding at their end.
  const int64_t longest = std::min(edge, CeilDiv(length, context.size()));
  const at::Tensor tail = at::cat(tails, 2);
  const at::Tensor all = GatherPartial(at::constant_pad_nd(tail, {0, 0, 0, longest - tail.size(1)}),
                                       1, longest * context.size(), context);
  const at::Tensor start = carried != nullptr && carried->defined()
                               ? *carried
                               : all.new_zeros({all.size(0), edge, all.size(2)});
  const auto before_rank = [&](int rank) {
    int64_t tokens = 0;
    for (int i = 0; i < rank; ++i) {
      tokens += std::min(edge, SplitRange(length, context.size(), i).size());
    }
    return LastTokens(at::cat({start, all.narrow(1, 0, tokens)}, 1), edge);
  };
  Tensors results = before_rank(context.rank()).split_with_sizes(widths, 2);
  for (size_t i = 0; i < parts.size(); ++i) results[i] = at::cat({results[i], parts[i]}, 1);
  if (carried != nullptr) *carried = before_rank(context.size());
  return results;
}

at::Tensor ContextDeltaRule(ops::DeltaRuleInputs inputs, const Group& context, Kernels kernels,
                            at::Tensor* carried) {
  TORCH_CHECK(!inputs.state.defined(), "Under context parallelism a state must be carried");
  if (context.size() == 1) {
    if (carried != nullptr) inputs.state = *carried;
    const auto [output, state] = ops::GatedDeltaRule(inputs, kernels);
    if (carried != nullptr) *carried = state;
    return output;
  }
  const int64_t key_dim = inputs.key.size(3);
  const int64_t value_dim = inputs.value.size(3);
  const at::Tensor column = at::arange(-value_dim, key_dim, inputs.key.options().dtype(at::kLong));
  inputs.state = column.slice(0, value_dim)
                     .unsqueeze(1)
                     .eq(column)
                     .to(inputs.beta.dtype())
                     .expand({inputs.value.size(0), inputs.value.size(2), -1, -1});
  inputs.value = at::constant_pad_nd(inputs.value, {0, key_dim});
  const auto [outputs, map] = ops::GatedDeltaRule(inputs, kernels);

  // [ranks, batch, heads, key_dim, the last state from 0 and then the linear term]
  const at::Tensor maps = GatherPartial(map.unsqueeze(0), 0, context.size(), context);
  // This sum over no ranks is 0. It makes the first rank join the all-gather's backward.
  at::Tensor state = maps.narrow(0, 0, 0).narrow(4, 0, value_dim).sum(0);
  if (carried != nullptr && carried->defined()) state = state + *carried;
  const Tensors of_rank = maps.unbind();
  const auto advance = [&](int first, int end) {
    for (int rank = first; rank < end; ++rank) {
      const Tensors terms = of_rank[rank].split_with_sizes({value_dim, key_dim}, 3);
      state = terms[0] + ops::BatchedMatmul(terms[1], state, kernels);
    }
    return state;
  };
  const at::Tensor first_state = advance(0, context.rank()).to(outputs.dtype());
  if (carried != nullptr) *carried = advance(context.rank(), context.size());
  const Tensors terms = outputs.split_with_sizes({value_dim, key_dim}, 3);
  return terms[0] +
         ops::BatchedMatmul(terms[1].transpose(1, 2), first_state, kernels).transpose(1, 2);
}

}  // namespace tessera
