#include "autograd/dispatch.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <numeric>
#include <span>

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

// The counts of all members, and then the choices of this one.
at::Tensor EvenRouting(int64_t choices, int64_t experts, int members) {
  Simulation::Current()->Assume("Expert routing is assumed to be even.");
  const at::Tensor in_turn = at::arange(choices, at::kLong).remainder(experts);
  return at::cat({in_turn.bincount({}, experts).repeat({members}), in_turn});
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

Dispatch::Permutation Dispatch::Permutation::To(const std::vector<int64_t>& places,
                                                at::Device device) {
  std::vector<int64_t> sources(places.size());
  for (int64_t source = 0; const int64_t place : places) sources[place] = source++;
  return {at::tensor(sources, at::kLong).to(device), at::tensor(places, at::kLong).to(device)};
}

// Backward picks rows too. Adding into them would, on a GPU, sum the copies in no fixed order.
at::Tensor Dispatch::Permutation::Apply(const at::Tensor& rows, int64_t copies) const {
  const at::Tensor picked =
      rows.detach().index_select(0, copies == 1 ? sources : sources.floor_divide(copies));
  return Differentiable("Permute", {rows}, {picked}, {places}, [copies](const Backward& in) {
    const at::Tensor back = in.grads[0].index_select(0, in.saved[0]);
    return Tensors{copies == 1 ? back : back.unflatten(0, {back.size(0) / copies, copies}).sum(1)};
  })[0];
}

Dispatch::Dispatch(const at::Tensor& choices, int64_t experts, const ExpertGroups& groups)
    : groups_(groups), copies_(choices.size(1) * groups.tensor.size()), rows_(experts) {
  const int members = groups.both.size();
  TORCH_CHECK(members == groups.expert.size() * groups.tensor.size(),
              "ExpertGroups::both must span the other two");
  const at::Tensor flat = choices.flatten();
  const at::Tensor own =
      at::zeros({1, experts}, flat.options()).index_add_(1, flat, at::ones_like(flat).unsqueeze(0));
  const at::Tensor all = groups.both.AllGather(own, 0, members);
  const at::Tensor on_host = Simulation::Has(choices) ? EvenRouting(flat.numel(), experts, members)
                                                      : at::cat({all.flatten(), flat}).cpu();
  const at::Tensor counts = on_host.narrow(0, 0, members * experts).view({members, experts});
  PlanSending(on_host.slice(0, members * experts), counts[groups.both.rank()], choices.device());
  PlanReceiving(counts, choices.device());
}

// A member gets its rows by expert, and those of an expert in the order of the tokens.
void Dispatch::PlanSending(const at::Tensor& choices, const at::Tensor& counts, at::Device device) {
  const int64_t experts = counts.numel();
  const int parts = groups_.tensor.size();
  std::vector<int64_t> next(experts);    // The place of its next row for the owner's first part.
  std::vector<int64_t> stride(experts);  // From there to that for the next part.
  for (int owner = 0; owner < groups_.expert.size(); ++owner) {
    const Range owned = SplitRange(experts, groups_.expert.size(), owner);
    const int64_t rows = SumOf(ValuesOf(counts), owned);
    for (int64_t place = c10::sum_integers(sent_), expert = owned.begin; expert < owned.end;
         ++expert) {
      next[expert] = place;
      stride[expert] = rows;
      place += ValuesOf(counts)[expert];
    }
    sent_.insert(sent_.end(), parts, rows);
  }
  std::vector<int64_t> places;
  places.reserve(choices.numel() * parts);
  for (const int64_t expert : ValuesOf(choices)) {
    for (int part = 0; part < parts; ++part) places.push_back(next[expert] + part * stride[expert]);
    ++next[expert];
  }
  by_rank_ = Permutation::To(places, device);
}

void Dispatch::PlanReceiving(const at::Tensor& counts, at::Device device) {
  const Range owned = groups_.expert.LocalRange(counts.size(1));
  const at::Tensor totals = counts.sum(0);
  std::vector<int64_t> next(counts.size(1));
  for (int64_t place = 0, expert = owned.begin; expert < owned.end; ++expert) {
    rows_[expert] = ValuesOf(totals)[expert];
    next[expert] = place;
    place += rows_[expert];
  }
  std::vector<int64_t> places;
  for (int member = 0; member < groups_.both.size(); ++member) {
    const std::span<const int64_t> from = ValuesOf(counts[member]);
    received_.push_back(SumOf(from, owned));
    for (int64_t expert = owned.begin; expert < owned.end; ++expert) {
      for (int64_t row = 0; row < from[expert]; ++row) places.push_back(next[expert]++);
    }
  }
  if (groups_.both.size() > 1) by_expert_ = Permutation::To(places, device);
}

at::Tensor Dispatch::Send(const at::Tensor& x) const {
  at::Tensor rows = by_rank_.Apply(x, copies_);
  if (groups_.both.size() == 1) return rows;
  return by_expert_.Apply(AllToAllRows(rows, sent_, received_, groups_.both));
}

at::Tensor Dispatch::Combine(const at::Tensor& results, const at::Tensor& gates) const {
  const at::Tensor returned =
      groups_.both.size() == 1
          ? results
          : AllToAllRows(by_expert_.Inverse().Apply(results), received_, sent_, groups_.both);
  // [tokens, k, moe_tp, dim]
  const at::Tensor copies = by_rank_.Inverse().Apply(returned).unflatten(
      0, {gates.size(0), gates.size(1), groups_.tensor.size()});
  return (copies * gates.unsqueeze(-1).unsqueeze(-1)).sum({1, 2}).to(results.dtype());
}

}  // namespace tessera
