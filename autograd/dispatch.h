// Expert-parallel dispatch: sends tokens to the ranks that own their chosen experts, and brings the
// results back. No token is dropped.
//
//   const Dispatch dispatch(choices, experts, groups);
//   y = GroupedMatmul(dispatch.Send(x), weights, dispatch.rows(), outputs);
//   y = dispatch.Combine(y, gates);
//
// Ranks may have any number of tokens, and may receive none. The rules of autograd/collectives.h
// apply.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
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

  // The rank in the `expert` group that owns expert `index` out of `experts`.
  int OwnerOf(int64_t index, int64_t experts) const {
    return static_cast<int>(index / CeilDiv(experts, expert.size()));
  }

  Group expert;  // Each rank owns its SplitRange of the experts.
  Group tensor;  // Each rank has a shard of the same experts, and computes a partial sum.
  Group both;    // The two groups combined, with `tensor` as the inner axis.
};

class Dispatch {
 public:
  // `choices` is [tokens, k], of expert indices below `experts`. The constructor is a collective.
  Dispatch(const at::Tensor& choices, int64_t experts, const ExpertGroups& groups,
           Kernels kernels = Kernels::kFast);

  // For each expert, how many rows Send returns on this rank. It is 0 for other ranks' experts.
  //
  // This method, and Send on more than one rank, need the token counts on the host. The first such
  // call waits for the counts, but not for work launched after the constructor.
  const std::vector<int64_t>& rows() const { return OnHost().rows; }
  // The end offset of each local expert's rows, as int32 on the device. It causes no host sync.
  at::Tensor Ends() const;

  // Sends `x` [tokens, dim], and returns the rows for this rank's experts, grouped by expert.
  // `meanwhile`, if set, is called while they travel, and its backward overlaps their gradients'
  // way back.
  at::Tensor Send(const at::Tensor& x, const std::function<void()>& meanwhile = nullptr) const;

  // Sends the experts' `results` back and returns [tokens, dim]: the sum of each token's results,
  // weighted by its `gates` [tokens, k].
  at::Tensor Combine(const at::Tensor& results, const at::Tensor& gates) const;

 private:
  struct Traffic {
    at::Tensor counts;
    std::vector<int64_t> sent;  // Row counts, by rank in `both`.
    std::vector<int64_t> received;
    std::vector<int64_t> rows;
    std::optional<ops::Permutation> by_expert;
  };

  ops::Permutation ByRank(const at::Tensor& choices, const at::Tensor& order,
                          const at::Tensor& starts) const;
  Traffic& OnHost() const;
  const ops::Permutation& ByExpert() const;
  // Then rows arrive in order by expert.
  bool OwnsOneExpert() const { return groups_.expert.LocalRange(counts_.size(1)).size() == 1; }

  ExpertGroups groups_;
  Kernels kernels_;
  int64_t copies_;     // Per token: one for each choice and each rank of the tensor group.
  at::Tensor counts_;  // [ranks in `both`, experts], on the device.
  ops::Permutation by_rank_;
  mutable std::optional<CopyToHost> arriving_counts_;
  mutable std::optional<Traffic> traffic_;
};

}  // namespace tessera
