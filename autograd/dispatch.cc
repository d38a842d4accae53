#include "autograd/dispatch.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "absl/strings/str_format.h"
#include "autograd/collectives.h"
#include "autograd/differentiable.h"
#include "autograd/ops/simulation.h"
#include "parallel/range.h"

namespace tessera {
namespace {

std::span<const int64_t> ValuesOf(const at::Tensor& dense) {
  return {dense.data_ptr<int64_t>(), static_cast<size_t>(dense.numel())};
}

int64_t SumOf(std::span<const int64_t> values, Range range) {
  return std::reduce(values.begin() + range.begin, values.begin() + range.end);
}

// Token counts [members, experts] for the planner, in which this rank has the busiest experts,
// since all others wait for those. If the experts' loads vary independently, the largest of n sums
// lies about sqrt(2 ln n) standard deviations above the mean.
at::Tensor AssumedRouting(int64_t choices, int64_t experts, const ExpertGroups& groups) {
  const Range owned = groups.expert.LocalRange(experts);
  const double spread = Simulation::Current()->expert_spread();
  const auto count = static_cast<double>(owned.size());
  const double excess =
      count == 0 ? 0 : spread * std::sqrt(2 * std::log(groups.expert.size()) / count);
  ops::NoteAssumption(
      excess == 0
          ? "Expert routing is assumed to be even."
          : absl::StrFormat("The experts' loads are assumed to vary by %.0f%%, so the busiest "
                            "rank has %.0f%% more tokens than the mean. See --expert_spread.",
                            100 * spread, 100 * excess)
                .c_str());
  const auto even = static_cast<double>(choices) * count / static_cast<double>(experts);
  const int64_t more = std::min<int64_t>(
      choices,
      std::llround(even * excess / std::max(1e-9, 1 - count / static_cast<double>(experts))));
  const at::Tensor routes = at::cat(
      {at::arange(choices - more, at::kLong).remainder(experts),
       at::arange(more, at::kLong).remainder(std::max<int64_t>(1, owned.size())) + owned.begin});
  return routes.bincount({}, experts).repeat({groups.both.size(), 1});
}

at::Tensor InverseOf(const at::Tensor& order) {
  return at::empty_like(order).scatter_(0, order, at::arange(order.numel(), order.options()));
}

}  // namespace

ExpertGroups ExpertGroups::Of(World& world, const Layout& layout) {
  const auto along = [&](const std::string& name, const Mesh::AxisNames& axes) {
    return world.GroupOf(name, layout.mesh(Layout::kMoe).GroupOf(world.rank(), axes),
                         Channel::kForeground);
  };
  return {along(Layout::kExpert, {Layout::kExpert}),
          along(Layout::NameOf(Layout::kMoe), {Layout::kTensor}),
          along("experts", {Layout::kExpert, Layout::kTensor})};
}

Dispatch::Dispatch(const at::Tensor& choices, int64_t experts, const ExpertGroups& groups,
                   Kernels kernels)
    : groups_(groups), kernels_(kernels), copies_(choices.size(1) * groups.tensor.size()) {
  const int members = groups.both.size();
  TORCH_CHECK(members == groups.expert.size() * groups.tensor.size(),
              "ExpertGroups::both must span the other two");
  // A radix sort takes a pass for each byte of its keys.
  const at::ScalarType key = experts < std::numeric_limits<int16_t>::max() ? at::kShort : at::kLong;
  const at::Tensor flat = choices.flatten();
  const auto [sorted, order] = flat.to(key).sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const at::Tensor starts = at::searchsorted(sorted, at::arange(experts + 1, sorted.options()));
  const at::Tensor own = starts.narrow(0, 1, experts) - starts.narrow(0, 0, experts);
  counts_ = members == 1 ? own.unsqueeze(0) : groups.both.AllGather(own.unsqueeze(0), 0, members);
  if (ops::IsSimulated(choices)) {
    arriving_counts_.emplace(AssumedRouting(flat.numel(), experts, groups));
  } else if (members > 1) {
    arriving_counts_.emplace(counts_);
  }
  by_rank_ = ByRank(flat, order, starts);
}

// Returns the permutation into send order: each rank gets its rows grouped by expert, and in token
// order within an expert. `order` sorts the choices that way, and `starts` is the offset of each
// expert's choices in `order`.
ops::Permutation Dispatch::ByRank(const at::Tensor& choices, const at::Tensor& order,
                                  const at::Tensor& starts) const {
  const int parts = groups_.tensor.size();
  if (parts == 1) return {order, InverseOf(order)};
  // Each tensor-parallel rank of an expert owner gets all of that owner's rows.
  const int64_t experts = counts_.size(1);
  const int64_t owned = CeilDiv(experts, groups_.expert.size());
  const at::Tensor first_expert = choices.floor_divide(owned) * owned;
  const at::Tensor begin = starts.index_select(0, first_expert);
  const at::Tensor rows = starts.index_select(0, (first_expert + owned).clamp_max(experts)) - begin;
  const at::Tensor places = ((InverseOf(order) + begin * (parts - 1)).unsqueeze(1) +
                             rows.unsqueeze(1) * at::arange(parts, rows.options()))
                                .flatten();
  return {InverseOf(places), places};
}

at::Tensor Dispatch::Ends() const {
  const at::Tensor totals = counts_.size(0) == 1 ? counts_[0] : counts_.sum(0);
  return groups_.expert.LocalSlice(totals, 0).cumsum(0, at::kInt);
}

Dispatch::Traffic& Dispatch::OnHost() const {
  if (traffic_) return *traffic_;
  if (!arriving_counts_) arriving_counts_.emplace(counts_);
  Traffic& traffic = traffic_.emplace(arriving_counts_->Wait().contiguous());
  const int64_t experts = counts_.size(1);
  for (int owner = 0; owner < groups_.expert.size(); ++owner) {
    traffic.sent.insert(traffic.sent.end(), groups_.tensor.size(),
                        SumOf(ValuesOf(traffic.counts[groups_.both.rank()]),
                              SplitRange(experts, groups_.expert.size(), owner)));
  }
  const Range owned = groups_.expert.LocalRange(experts);
  traffic.rows.resize(experts);
  for (int member = 0; member < groups_.both.size(); ++member) {
    const std::span<const int64_t> from = ValuesOf(traffic.counts[member]);
    traffic.received.push_back(SumOf(from, owned));
    for (int64_t expert = owned.begin; expert < owned.end; ++expert)
      traffic.rows[expert] += from[expert];
  }
  return traffic;
}

// Returns the permutation from arrival order (by sender, then by expert) to order by expert.
const ops::Permutation& Dispatch::ByExpert() const {
  Traffic& traffic = OnHost();
  if (traffic.by_expert) return *traffic.by_expert;
  std::vector<int64_t> next(traffic.rows.size());
  std::exclusive_scan(traffic.rows.begin(), traffic.rows.end(), next.begin(), int64_t{0});
  const Range owned = groups_.expert.LocalRange(counts_.size(1));
  std::vector<int64_t> places;
  for (int member = 0; member < groups_.both.size(); ++member) {
    const std::span<const int64_t> from = ValuesOf(traffic.counts[member]);
    for (int64_t expert = owned.begin; expert < owned.end; ++expert) {
      for (int64_t row = 0; row < from[expert]; ++row) places.push_back(next[expert]++);
    }
  }
  const at::Tensor on_device = CopyToDevice(at::tensor(places, at::kLong), counts_.device());
  return traffic.by_expert.emplace(InverseOf(on_device), on_device);
}

// The device permutes while the host waits for the counts, and runs the all-to-all while the host
// builds the second permutation.
at::Tensor Dispatch::Send(const at::Tensor& x, const std::function<void()>& meanwhile) const {
  at::Tensor rows = ops::Permute(x, by_rank_, copies_, kernels_);
  if (groups_.both.size() == 1) {
    if (meanwhile) meanwhile();
    return rows;
  }
  const Traffic& traffic = OnHost();
  if (meanwhile) {
    Pending travelling =
        StartAllToAllRows(std::exchange(rows, {}), traffic.sent, traffic.received, groups_.both);
    meanwhile();
    rows = travelling.Wait();
  } else {
    rows = AllToAllRows(rows, traffic.sent, traffic.received, groups_.both);
  }
  return OwnsOneExpert() ? rows : ops::Permute(rows, ByExpert(), 1, kernels_);
}

at::Tensor Dispatch::Combine(const at::Tensor& results, const at::Tensor& gates) const {
  const at::Tensor returned =
      groups_.both.size() == 1
          ? results
          : AllToAllRows(OwnsOneExpert() ? results
                                         : ops::Permute(results, ByExpert().Inverse(), 1, kernels_),
                         OnHost().received, OnHost().sent, groups_.both);
  const int parts = groups_.tensor.size();
  return ops::Combine(returned, by_rank_, parts == 1 ? gates : gates.repeat_interleave(parts, 1),
                      kernels_);
}

}  // namespace tessera
