// Takes tokens to the ranks of the experts that they chose, and the results back. None is dropped.
//
//   const Dispatch dispatch(choices, experts, groups);
//   y = GroupedMatmul(dispatch.Send(x), weights, dispatch.rows(), outputs);
//   y = dispatch.Combine(y, gates);
//
// Ranks may have any number of tokens, and may receive none. The rules of autograd/collectives.h
// hold.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "autograd/ops/experts.h"
#include "parallel/group.h"
#include "parallel/layout.h"
#include "parallel/transfer.h"
#include "parallel/world.h"

namespace tessera {

struct ExpertGroups {
  static ExpertGroups Of(World& world, const Layout& layout);

  // The member of `expert` that has an expert.
  int OwnerOf(int64_t index, int64_t experts) const {
    return static_cast<int>(index / CeilDiv(experts, expert.size()));
  }

  Group expert;  // Each member has its SplitRange of the experts.
  Group tensor;  // Each member has a part of the same experts, and gives a partial sum.
  Group both;    // With `tensor` inside `expert`.
};

class Dispatch {
 public:
  // `choices` is [tokens, k], of indices below `experts`. It is a collective.
  Dispatch(const at::Tensor& choices, int64_t experts, const ExpertGroups& groups,
           Kernels kernels = Kernels::kFast);

  // For each expert, how many rows Send gives this rank. It is 0 for those of other ranks.
  //
  // The host needs the counts for this, and for Send among several ranks. The first of those calls
  // waits for them, but not for work that was launched after the constructor's.
  const std::vector<int64_t>& rows() const { return OnHost().rows; }
  // Where the rows of each of this rank's experts end, as int32 on the device. It does not wait.
  at::Tensor Ends() const;

  // [tokens, dim] to the rows of this rank's experts, one expert after another.
  at::Tensor Send(const at::Tensor& x) const;

  // The results for those rows to [tokens, dim]: each token's are summed, times its `gates`
  // [tokens, k].
  at::Tensor Combine(const at::Tensor& results, const at::Tensor& gates) const;

 private:
  struct Traffic {
    at::Tensor counts;
    std::vector<int64_t> sent;  // Rows, by member of `both`.
    std::vector<int64_t> received;
    std::vector<int64_t> rows;
    std::optional<ops::Permutation> by_expert;
  };

  ops::Permutation ByRank(const at::Tensor& choices, const at::Tensor& order,
                          const at::Tensor& starts) const;
  Traffic& OnHost() const;
  const ops::Permutation& ByExpert() const;

  ExpertGroups groups_;
  Kernels kernels_;
  int64_t copies_;     // Of each token: one for each choice and each member of the tensor group.
  at::Tensor counts_;  // [members of `both`, experts], on the device.
  ops::Permutation by_rank_;
  mutable std::optional<CopyToHost> arriving_counts_;
  mutable std::optional<Traffic> traffic_;
};

}  // namespace tessera
