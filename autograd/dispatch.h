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
#include <vector>

#include "parallel/group.h"
#include "parallel/layout.h"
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
  // `choices` is [tokens, k], of indices below `experts`. It is a collective, and waits for the
  // device: the host must know how many rows will come.
  Dispatch(const at::Tensor& choices, int64_t experts, const ExpertGroups& groups);

  // For each expert, how many rows Send gives this rank. It is 0 for those of other ranks.
  const std::vector<int64_t>& rows() const { return rows_; }

  // [tokens, dim] to the rows of this rank's experts, one expert after another.
  at::Tensor Send(const at::Tensor& x) const;

  // The results for those rows to [tokens, dim]: each token's are summed, times its `gates`
  // [tokens, k].
  at::Tensor Combine(const at::Tensor& results, const at::Tensor& gates) const;

 private:
  struct Permutation {
    static Permutation To(const std::vector<int64_t>& places, at::Device device);

    Permutation Inverse() const { return {places, sources}; }
    // Of rows that stand for so many `copies` each.
    at::Tensor Apply(const at::Tensor& rows, int64_t copies = 1) const;

    at::Tensor sources;  // By place after it.
    at::Tensor places;   // By place before it.
  };

  void PlanSending(const at::Tensor& choices, const at::Tensor& counts, at::Device device);
  void PlanReceiving(const at::Tensor& counts, at::Device device);

  ExpertGroups groups_;
  int64_t copies_;  // Of each token: one for each choice and each member of the tensor group.
  Permutation by_rank_;
  Permutation by_expert_;
  std::vector<int64_t> sent_;  // Rows, by member of `both`.
  std::vector<int64_t> received_;
  std::vector<int64_t> rows_;
};

}  // namespace tessera
