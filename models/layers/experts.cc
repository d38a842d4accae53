#include "models/layers/experts.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <string>
#include <utility>

#include "autograd/collectives.h"
#include "autograd/grouped_matmul.h"
#include "autograd/ops/experts.h"

namespace tessera {

class Experts::Weight : public LinearBase {
 public:
  Weight(const Sharding& sharding, const LinearOptions& options)
      : LinearBase(sharding.whole_shape()[1], sharding.whole_shape()[0], options) {
    Reshard(weight(), sharding);
  }

  using LinearBase::adapter;
  using LinearBase::CheckReady;
  using LinearBase::matmul;
};

Experts::Experts(int64_t count, int64_t dim, int64_t hidden_dim, ExpertGroups groups,
                 LinearOptions options, Activation activation)
    : dim_(dim),
      hidden_dim_(hidden_dim),
      activation_(activation),
      groups_(std::move(groups)),
      kernels_(options.kernels) {
  TORCH_CHECK(count > 0, "There must be an expert");
  if (std::exchange(options.bias, false)) {
    for (const auto& [name, width] :
         {std::pair{"w1_bias", hidden_dim}, {"w3_bias", hidden_dim}, {"w2_bias", dim}}) {
      const Sharding sharding({count, width}, {{groups_.expert, Placement::Split(0)},
                                               {groups_.tensor, Placement::Split(1)}});
      biases_.push_back(AddParameter(name, sharding, {}));
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    const auto expert = register_module(std::to_string(i), std::make_shared<torch::nn::Module>());
    const Sharding up({hidden_dim, dim},
                      {{groups_.expert, Placement::OwnedBy(groups_.OwnerOf(i, count))},
                       {groups_.tensor, Placement::Split(0)}});
    gates_.push_back(expert->register_module("w1", std::make_shared<Weight>(up, options)));
    // In this order w1 and w3 are adjacent in a data-parallel bucket, and fuse into one matmul.
    ups_.push_back(expert->register_module("w3", std::make_shared<Weight>(up, options)));
    downs_.push_back(
        expert->register_module("w2", std::make_shared<Weight>(up.Transposed(0, 1), options)));
  }
}

at::Tensor Experts::forward(const at::Tensor& x, const at::Tensor& choices, const at::Tensor& gates,
                            const std::function<void()>& meanwhile) const {
  const Dispatch dispatch(choices, std::ssize(gates_), groups_, kernels_);
  const at::Tensor rows = dispatch.Send(x, meanwhile);
  std::vector<at::Tensor> ins;
  std::vector<at::Tensor> outs;
  const Range owned = groups_.expert.LocalRange(std::ssize(gates_));
  for (int64_t i = owned.begin; i < owned.end; ++i) {
    ins.insert(ins.end(), {gates_[i]->weight(), ups_[i]->weight()});
    outs.push_back(downs_[i]->weight());
  }
  const std::vector<at::Tensor> biases = BiasesOfRows(dispatch, rows.size(0));
  const auto biased = [&](const at::Tensor& y, size_t i) {
    return biases.empty() ? y : y + biases[i];
  };
  const auto activate = [&](const at::Tensor& gate, const at::Tensor& up) {
    const at::Tensor whole_gate = biased(WithAdapters(gate, rows, gates_, dispatch), 0);
    return ops::Glu(activation_, whole_gate, biased(WithAdapters(up, rows, ups_, dispatch), 1),
                    kernels_);
  };
  at::Tensor hidden;
  at::Tensor y;
  if (!HasFp8() && AreTrainedAlike() && ops::CanGroup(ins, 2, kernels_) &&
      ops::CanGroup(outs, 1, kernels_)) {
    const at::Tensor ends = dispatch.Ends();
    const std::vector<at::Tensor> both = ops::GroupedLinears(rows, ins, 2, ends);
    hidden = activate(both[0], both[1]);
    y = ops::GroupedLinears(hidden, outs, 1, ends)[0];
  } else {
    const int64_t hidden_dim = groups_.tensor.LocalRange(hidden_dim_).size();
    const at::Tensor gate = Multiply(rows, gates_, dispatch.rows(), hidden_dim);
    hidden = activate(gate, Multiply(rows, ups_, dispatch.rows(), hidden_dim));
    y = Multiply(hidden, downs_, dispatch.rows(), dim_);
  }
  return dispatch.Combine(biased(WithAdapters(y, hidden, downs_, dispatch), 2), gates);
}

// Adds to `y`, the product of `x` and `weights`, the updates of those weights' adapters.
at::Tensor Experts::WithAdapters(const at::Tensor& y, const at::Tensor& x, const Weights& weights,
                                 const Dispatch& dispatch) const {
  const auto is_adapted = [](const auto& weight) { return weight->adapter().defined(); };
  const auto first = std::ranges::find_if(weights, is_adapted);
  if (first == weights.end()) return y;
  const ops::LowRank like = (*first)->adapter();
  const int64_t rank = like.b.size(1);
  const Range owned = groups_.expert.LocalRange(std::ssize(weights));
  std::vector<at::Tensor> as;
  std::vector<at::Tensor> bs;
  for (int64_t i = 0; const auto& weight : weights) {
    const auto [a, b, scale] = weight->adapter();
    as.push_back(a.defined() ? a : at::zeros({rank, x.size(1)}, x.options()));
    bs.push_back(a.defined() ? b : at::zeros({y.size(1), rank}, x.options()));
    // The tensor group splits one factor, and each rank gets a part of the other's gradient.
    at::Tensor& whole = &weights == &downs_ ? bs.back() : as.back();
    if (owned.begin <= i && i < owned.end) whole = Copy(whole, groups_.tensor);
    ++i;
  }
  const auto multiply = [&](const at::Tensor& rows, const std::vector<at::Tensor>& factors,
                            int64_t out) {
    const std::vector own(factors.begin() + owned.begin, factors.begin() + owned.end);
    return std::ranges::all_of(weights, is_adapted) && ops::CanGroup(own, 1, kernels_)
               ? ops::GroupedLinears(rows, own, 1, dispatch.Ends())[0]
               : GroupedMatmul(rows, factors, dispatch.rows(), out, {kernels_});
  };
  return y + multiply(multiply(x, as, rank) * like.scale, bs, y.size(1));
}

// Whether each of the three weights is frozen in all experts or in none. Otherwise, ranks that look
// only at their own experts could disagree on whether there is a backward.
bool Experts::AreTrainedAlike() const {
  const auto are_alike = [](const Weights& weights) {
    return std::ranges::all_of(weights, [&](const auto& one) {
      return one->weight().requires_grad() == weights[0]->weight().requires_grad();
    });
  };
  return are_alike(gates_) && are_alike(ups_) && are_alike(downs_);
}

// Looks up each row's expert in the three tables of biases. The tensor group's results are summed,
// so each rank adds only its own features of the last bias.
std::vector<at::Tensor> Experts::BiasesOfRows(const Dispatch& dispatch, int64_t rows) const {
  if (biases_.empty()) return {};
  CheckReady();
  const at::Tensor ends = dispatch.Ends();
  const at::Tensor experts = at::searchsorted(ends, at::arange(rows, ends.options()),
                                              /*out_int32=*/false, /*right=*/true);
  const Range own = groups_.tensor.LocalRange(dim_);
  const at::Tensor down = at::constant_pad_nd(biases_[2], {own.begin, dim_ - own.end});
  return {ops::Embedding(biases_[0], experts, kernels_),
          ops::Embedding(biases_[1], experts, kernels_), ops::Embedding(down, experts, kernels_)};
}

std::vector<ops::OpUse> Experts::Ops() const {
  std::vector<ops::OpUse> uses = {{ops::Op::kPermutation}, {ops::Op::kGate}};
  if (!HasFp8())
    uses.push_back({ops::Op::kGroupedMatmul, groups_.tensor.LocalRange(hidden_dim_).size()});
  return uses;
}

bool Experts::HasFp8() const {
  const auto is_fp8 = [](const auto& weight) { return weight->matmul().fp8.has_value(); };
  return std::ranges::any_of(gates_, is_fp8) || std::ranges::any_of(ups_, is_fp8) ||
         std::ranges::any_of(downs_, is_fp8);
}

// One GroupedMatmul, or several if only some of the experts use fp8.
at::Tensor Experts::Multiply(const at::Tensor& x, const Weights& weights,
                             const std::vector<int64_t>& rows, int64_t out) {
  std::vector<at::Tensor> products;
  int64_t done = 0;
  for (size_t next = 0; next < weights.size();) {
    const MatmulOptions& options = weights[next]->matmul();
    std::vector<at::Tensor> alike;
    std::vector<int64_t> counts;
    for (; next < weights.size() &&
           weights[next]->matmul().fp8.has_value() == options.fp8.has_value();
         ++next) {
      weights[next]->CheckReady();
      alike.push_back(weights[next]->weight());
      counts.push_back(rows[next]);
    }
    const int64_t count = c10::sum_integers(counts);
    products.push_back(GroupedMatmul(alike.size() == weights.size() ? x : x.narrow(0, done, count),
                                     alike, counts, out, options));
    done += count;
  }
  return products.size() == 1 ? products[0] : at::cat(products);
}

}  // namespace tessera
