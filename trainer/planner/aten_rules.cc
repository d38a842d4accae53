#include "trainer/planner/aten_rules.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "autograd/ops/simulation.h"
#include "parallel/range.h"

namespace tessera {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using Tensors = std::vector<at::Tensor>;
using Rule = Tensors (*)(Arguments);

// libtorch keeps this key, which comes after autograd, for tensors without values.
constexpr c10::DispatchKey kKey = c10::DispatchKey::Fake;
constexpr c10::DispatchKeySet kAfterKey(c10::DispatchKeySet::FULL_AFTER, kKey);

template <typename Visit>
void ForEachTensor(Arguments values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList()) ForEachTensor(value.toListRef(), visit);
  }
}

at::Tensor Like(const c10::IValue& x, at::IntArrayRef shape) {
  return at::empty(shape, x.toTensor().options());
}

at::DimVector BroadcastShape(Arguments in) {
  at::DimVector shape;
  ForEachTensor(in,
                [&](const at::Tensor& x) { shape = at::infer_size_dimvector(shape, x.sizes()); });
  return shape;
}

Tensors Pointwise(Arguments in) {
  at::native::ResultTypeState type;
  ForEachTensor(in,
                [&](const at::Tensor& x) { type = at::native::update_result_type_state(x, type); });
  return {
      at::empty(BroadcastShape(in), at::device(at::kMeta).dtype(at::native::result_type(type)))};
}

// A pointwise op whose last argument is `out`.
Tensors PointwiseInto(Arguments in) {
  return {in.back().toTensor().resize_(BroadcastShape(in.slice(0, in.size() - 1)))};
}

Tensors InPlace(Arguments in) { return {in[0].toTensor()}; }

// A copy from the meta device to the host yields zeros.
Tensors Copy(Arguments in) {
  if (in[0].toTensor().is_cpu()) in[0].toTensor().zero_();
  return InPlace(in);
}

Tensors Indices(Arguments in, at::IntArrayRef shape) {
  return {at::empty(shape, in[0].toTensor().options().dtype(at::kLong))};
}

// The shape rules, by op name. A size that depends on values is taken at its maximum.
const std::map<std::string, Rule>& Rules() {
  static const auto* const rules = new std::map<std::string, Rule>{
      {"aten::_grouped_mm",
       [](Arguments in) -> Tensors {
         // The offsets cut the rows of `a` if `b` has three dims, and otherwise the summed dim.
         const at::Tensor& a = in[0].toTensor();
         const at::Tensor& b = in[1].toTensor();
         if (b.dim() == 3) return {Like(in[0], {a.size(0), b.size(2)})};
         return {Like(in[0], {in[2].toTensor().numel(), a.size(0), b.size(1)})};
       }},
      {"aten::_scaled_mm",
       [](Arguments in) -> Tensors {
         return {at::empty({in[0].toTensor().size(0), in[1].toTensor().size(1)},
                           at::device(at::kMeta).dtype(in[6].toScalarType()))};
       }},
      {"aten::_unique",
       [](Arguments in) -> Tensors {
         const at::IntArrayRef shape = in[0].toTensor().sizes();
         return {Like(in[0], shape), Indices(in, shape)[0]};
       }},
      {"aten::embedding_dense_backward",
       [](Arguments in) -> Tensors {
         return {Like(in[0], {in[2].toInt(), in[0].toTensor().size(-1)})};
       }},
      {"aten::floor_divide", Pointwise},
      {"aten::index_select",
       [](Arguments in) -> Tensors {
         const at::Tensor& x = in[0].toTensor();
         const int64_t dim = c10::maybe_wrap_dim(in[1].toInt(), x.dim());
         return {Like(in[0], Resized(x.sizes(), dim, in[2].toTensor().numel()))};
       }},
      {"aten::isnan",
       [](Arguments in) -> Tensors { return {at::empty_like(in[0].toTensor(), at::kBool)}; }},
      {"aten::searchsorted", [](Arguments in) { return Indices(in, in[1].toTensor().sizes()); }},
      {"aten::nonzero",
       [](Arguments in) {
         return Indices(in, {in[0].toTensor().numel(), in[0].toTensor().dim()});
       }},
  };
  return *rules;
}

// For an op without one of these kernels, libtorch dispatches to a kernel that throws.
bool HasMetaKernel(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  return std::ranges::any_of(
      std::array{Meta, CompositeExplicitAutograd, CompositeExplicitAutogradNonFunctional,
                 CompositeImplicitAutograd},
      [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

// Null if libtorch's own meta kernel should run, or if the op has neither a kernel nor a rule.
Rule RuleFor(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.returns().empty()) return [](Arguments) { return Tensors(); };
  if (schema.name() == "aten::copy_") return Copy;
  if (schema.is_mutable() && schema.name().ends_with('_')) return InPlace;
  // The `out` variants of matmuls that only CUDA implements.
  if (schema.is_mutable() && schema.name().ends_with("mm") && !HasMetaKernel(op)) {
    return [](Arguments in) { return Tensors{in.back().toTensor()}; };
  }
  if (const auto known = Rules().find(schema.name());
      known != Rules().end() && !schema.is_mutable()) {
    return known->second;
  }
  if (HasMetaKernel(op) || !op.hasTag(at::Tag::pointwise) || schema.returns().size() > 1) {
    return nullptr;
  }
  return schema.is_mutable() ? PointwiseInto : Pointwise;
}

// How to run and charge one op, worked out once from its schema.
struct Treatment {
  explicit Treatment(const c10::OperatorHandle& op)
      : rule(RuleFor(op)), has_kernel(HasMetaKernel(op)) {
    const c10::FunctionSchema& schema = op.schema();
    const std::string& name = schema.name();
    const bool writes = schema.is_mutable() && !op.hasTag(at::Tag::inplace_view);
    const bool aliases = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
    is_free = (aliases && !writes) || absl::StrContains(name, "empty") ||
              name == "aten::_has_compatible_shallow_copy_type";
    needs_value = name == "aten::_local_scalar_dense";
    reads_inputs = !name.ends_with("_like");
    counts_results = !writes || (rule == InPlace && name != "aten::zero_" && name != "aten::fill_");
    if (name == "aten::mm" || name == "aten::bmm" || name == "aten::_scaled_mm") factor = 0;
    is_grouped = name == "aten::_grouped_mm";
    if (name.starts_with("aten::addmm") || name.starts_with("aten::baddbmm")) factor = 1;
  }

  static const Treatment& Of(const c10::OperatorHandle& op) {
    thread_local std::unordered_map<c10::OperatorHandle, Treatment> known;
    return known.try_emplace(op, op).first->second;
  }

  Rule rule;
  bool has_kernel;
  bool is_free;
  bool needs_value;
  bool is_grouped;
  bool reads_inputs;
  // If false, the results are only written, and are counted among the arguments.
  bool counts_results;
  int factor = -1;  // For a matmul, the index of its left operand among the arguments.
};

void Run(const c10::OperatorHandle& op, const Treatment& treatment, c10::DispatchKeySet keys,
         torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(!treatment.needs_value, "it needs the value of a tensor");
  TORCH_CHECK_NOT_IMPLEMENTED(treatment.rule || treatment.has_kernel, "there is no shape rule for ",
                              op.operator_name());
  if (!treatment.rule) return op.redispatchBoxed(keys & kAfterKey, stack);
  const size_t count = op.schema().arguments().size();
  const Tensors results = treatment.rule(torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

void Intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // An op that calls other ops is charged only once.
  thread_local bool is_inside = false;
  const Treatment& treatment = Treatment::Of(op);
  const Arguments in = torch::jit::last(*stack, op.schema().arguments().size());
  const bool makes_meta = std::ranges::any_of(
      in, [](const c10::IValue& value) { return value.isDevice() && value.toDevice().is_meta(); });
  const bool takes_meta = keys.has_backend(c10::BackendComponent::MetaBit);
  if (treatment.is_free || !(takes_meta || makes_meta)) {
    return op.redispatchBoxed(keys & kAfterKey, stack);
  }

  Cost cost{.name = op.schema().name()};
  const auto count = [&](const at::Tensor& x) {
    if (x.is_meta()) cost.bytes += ops::BytesOf(x);
  };
  if (treatment.reads_inputs) ForEachTensor(in, count);
  int64_t depth = 0;
  if (treatment.factor >= 0) {
    const at::Tensor& factor = in[treatment.factor].toTensor();
    cost.kind = Cost::Kind::kMatmul;
    cost.dtype = factor.scalar_type();
    depth = factor.size(-1);
  }
  if (treatment.is_grouped) {
    ops::Charge({in[2].toTensor()});  // A first kernel lays the groups out.
    cost.kind = Cost::Kind::kGroupedMatmul;
    cost.dtype = in[0].toTensor().scalar_type();
    cost.flops = 2.0 * static_cast<double>(in[0].toTensor().numel() * in[1].toTensor().size(-1));
  }
  const bool was_inside = std::exchange(is_inside, true);
  const absl::Cleanup leave = [was_inside] { is_inside = was_inside; };
  takes_meta ? Run(op, treatment, keys, stack) : op.redispatchBoxed(keys & kAfterKey, stack);
  if (was_inside || Simulation::Current() == nullptr) return;
  const Arguments out = torch::jit::last(*stack, op.schema().returns().size());
  if (treatment.counts_results) ForEachTensor(out, count);
  if (depth > 0) {
    cost.flops = 2 * static_cast<double>(depth) * static_cast<double>(out[0].toTensor().numel());
  }
  Simulation::Current()->Spend(cost);
}

bool TakesAnyData(const at::Tensor& /*self*/, const at::Tensor& /*from*/) { return true; }

// The registrations are never undone, as other threads may be using them.
c10::DispatchKey Register() {
  const auto library = [](const char* name_space, c10::DispatchKey key) {
    static absl::NoDestructor<std::deque<torch::Library>> all;
    return &all->emplace_back(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
  };
  library("_", kKey)->fallback(torch::CppFunction::makeFromBoxedFunction<&Intercept>());
  // These views and allocations are most of the calls and cost nothing, so they bypass Intercept.
  torch::Library* const frequent = library("aten", kKey);
  for (const char* name :
       {"alias", "as_strided", "detach", "empty.memory_format", "empty_strided", "expand",
        "select.int", "slice.Tensor", "split_with_sizes", "squeeze.dim", "t", "transpose.int",
        "unsqueeze", "view", "_reshape_alias", "_unsafe_view"}) {
    frequent->impl(name, torch::CppFunction::makeFallthrough());
  }
  library("aten", c10::DispatchKey::AutogradMeta)
      ->impl("_has_compatible_shallow_copy_type", TakesAnyData);
  return kKey;
}

c10::DispatchKey RegisteredKey() {
  static const c10::DispatchKey key = Register();
  return key;
}

}  // namespace

AtenRules::AtenRules() : guard_(RegisteredKey()) {}

}  // namespace tessera
