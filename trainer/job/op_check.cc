#include "trainer/job/op_check.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <mutex>
#include <ranges>
#include <set>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "autograd/ops/gpu.h"
#include "base/catching.h"
#include "parallel/agree.h"
#include "trainer/job/op_cases.h"

namespace tessera {
namespace {

using ops::Form;
using ops::Op;

// Returns the op's results, followed by the inputs' gradients. `seed_of` returns the gradient to
// backpropagate from a result.
Tensors Evaluate(const OpCase& test, Tensors inputs, Kernels kernels,
                 const std::function<at::Tensor(const at::Tensor&)>& seed_of) {
  const BackwardOnThisThread here;
  const at::AutoGradMode with_gradients(test.is_differentiable);
  for (at::Tensor& x : inputs) x = x.detach().requires_grad_(test.is_differentiable);
  Tensors results = test.run(inputs, kernels);
  if (!test.is_differentiable) return results;
  Tensors roots;
  Tensors seeds;
  for (at::Tensor& y : results) {
    if (!y.requires_grad()) continue;
    roots.push_back(y);
    y = y.detach();
    seeds.push_back(seed_of(y));
  }
  return Joined(results, torch::autograd::grad(roots, inputs, seeds));
}

// Standard normal values that both the dtype and float64 hold exactly.
at::Tensor Normal(at::IntArrayRef shape, at::ScalarType dtype, uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kFloat).to(dtype);
}

// The relative error of the 2-norm or of the worst element, whichever is larger. NaN counts as
// infinite.
double RelativeError(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.sizes() != expected.sizes()) return INFINITY;
  const at::Tensor exact = expected.to(at::kDouble);
  const at::Tensor error = (actual.cpu().to(at::kDouble) - exact).abs();
  const auto relative =
      at::maximum(error.norm() / exact.norm(), error.max() / exact.abs().max()).item<double>();
  return std::isnan(relative) ? INFINITY : relative;
}

// Bytes that a form of attention holds for each pair of a query and a key, in each sample.
double BytesPerPair(const ops::OpUse& use, Form form, at::ScalarType dtype) {
  if (use.op != Op::kAttention && use.op != Op::kLocalAttention) return 0;
  if (form == Form::kReference) return static_cast<double>(sizeof(float) * use.heads);
  const bool has_mask = form == Form::kMemoryEfficient && use.op == Op::kLocalAttention;
  return has_mask ? static_cast<double>(c10::elementSize(dtype)) : 0;
}

absl::Status CheckFits(const KernelNeeds& needs, const ops::OpUse& use, Form form) {
  // Each layer saves its own probabilities, and one at a time has two more such tensors.
  const int64_t layers = needs.recomputes ? 1 : std::ranges::count(needs.uses, use);
  const double bytes = BytesPerPair(use, form, needs.dtype) *
                       static_cast<double>(form == Form::kReference ? layers + 2 : 1) *
                       static_cast<double>(needs.samples) * std::pow(needs.length, 2);
  if (bytes < static_cast<double>(ops::Gpu::Of(needs.device)->MemoryBytes(needs.device))) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrFormat("would need %.0f GiB", bytes / (1 << 30)));
}

// The trials that all ranks have passed. A process may make several jobs, as verify does.
class Passed {
 public:
  static Passed& All() {
    static absl::NoDestructor<Passed> all;
    return *all;
  }

  bool Has(const Trial& trial, Form form) {
    const std::scoped_lock lock(mutex_);
    return keys_.contains(KeyOf(trial, form));
  }
  void Add(const Trial& trial, Form form) {
    const std::scoped_lock lock(mutex_);
    keys_.insert(KeyOf(trial, form));
  }
  void Clear() {
    const std::scoped_lock lock(mutex_);
    keys_.clear();
  }

 private:
  static std::string KeyOf(const Trial& trial, Form form) {
    return c10::str(NameOf(trial.use.op), trial.use.width, NameOf(form), trial.device, trial.dtype);
  }

  std::mutex mutex_;
  std::set<std::string> keys_;
};

using Failures = std::map<std::pair<Op, Form>, std::string>;

// Returns the first form that passes on all ranks. Those that fail are disabled, and added to
// `failures`.
std::optional<Form> Settle(const Group& everyone, const KernelNeeds& needs, const Trial& trial,
                           Failures& failures) {
  const std::vector<Form> forms = trial.Forms();
  if (forms.size() == 1) return Form::kReference;
  for (const Form form : forms) {
    if (failures.contains({trial.use.op, form})) continue;
    absl::Status own = form == forms[0] ? absl::OkStatus() : CheckFits(needs, trial.use, form);
    if (own.ok() && !Passed::All().Has(trial, form)) own = trial.Error(form).status();
    if (!own.ok() && everyone.size() > 1) {
      own = absl::InternalError(absl::StrCat("on rank ", everyone.rank(), " ", own.message()));
    }
    const absl::Status agreed = Agree(everyone, own);
    if (agreed.ok()) {
      Passed::All().Add(trial, form);
      return form;
    }
    ops::Withdraw(trial.use.op, form);
    failures[{trial.use.op, form}] = absl::StrCat(NameOf(form), " ", agreed.message());
  }
  return std::nullopt;
}

// Lists the failures of the trial's forms, in their order of preference.
std::string Describe(const Failures& failures, const Trial& trial) {
  std::vector<std::string> own;
  for (const Form form : trial.Forms()) {
    if (const auto failure = failures.find({trial.use.op, form}); failure != failures.end())
      own.push_back(failure->second);
  }
  return absl::StrJoin(own, "; ");
}

}  // namespace

absl::StatusOr<double> Trial::Error(Form form) const {
  const OpCase test = CaseFor(use);
  const auto evaluate = [&](const at::TensorOptions& options, Kernels kernels) {
    Tensors inputs;
    for (const auto& shape : test.shapes)
      inputs.push_back(Normal(shape, dtype, inputs.size()).to(options));
    return Evaluate(test, inputs, kernels, [&, seed = 100](const at::Tensor& y) mutable {
      return Normal(y.sizes(), dtype, ++seed).to(y.options());
    });
  };
  const Tensors expected = evaluate(at::kDouble, Kernels::kAten);
  const absl::StatusOr<Tensors> actual = Catching([&]() -> absl::StatusOr<Tensors> {
    const ops::ForcedForm forced(use.op, form);
    Tensors results = evaluate(at::device(device).dtype(dtype), Kernels::kFast);
    for (at::Tensor& result : results) result = result.cpu();
    return results;
  });
  if (!actual.ok()) {
    const std::string_view first_line = *absl::StrSplit(actual.status().message(), '\n').begin();
    return absl::InternalError(absl::StrCat("failed: ", first_line));
  }
  double largest = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    // Four roundings to bfloat16. The tensor cores sum fp8 in about 14 bits, and the reference may
    // round a float32 sum's terms.
    const bool is_narrow = actual->at(i).scalar_type() == at::kBFloat16 ||
                           use.op == Op::kFp8Matmul ||
                           (form == Form::kReference && dtype == at::kBFloat16);
    const double rounding = is_narrow ? 0x1p-6 : 2e-5;
    const double tolerance = test.is_exact ? 0 : rounding;
    const double error = RelativeError(actual->at(i), expected[i]);
    if (error > tolerance) {
      return absl::InternalError(absl::StrFormat("differed from the reference by %.1e", error));
    }
    largest = std::max(largest, error);
  }
  return largest;
}

Trial::Rate Trial::Measure(Form form) const {
  const bool is_gpu = !device.is_cpu();
  const OpCase test = CaseFor(use, is_gpu ? 16384 : 1024);
  Tensors inputs;
  for (const auto& shape : test.shapes)
    inputs.push_back(at::randn(shape, at::device(device).dtype(dtype)));
  const ops::ForcedForm forced(use.op, form);
  const auto run = [&] { return Evaluate(test, inputs, Kernels::kFast, std::identity()); };
  const auto settled_time = [&] {
    at::zeros({}, device).item();
    return std::chrono::steady_clock::now();
  };
  double bytes = 0;
  for (const at::Tensor& x : Joined(inputs, run())) bytes += static_cast<double>(x.nbytes());
  const int repeats = is_gpu ? 5 : 1;
  const auto start = settled_time();
  for (int i = 0; i < repeats; ++i) run();
  const double seconds = std::chrono::duration<double>(settled_time() - start).count() / repeats;
  return {test.flops / seconds, bytes / seconds};
}

absl::StatusOr<Facts> SelectForms(const Group& everyone, const KernelNeeds& needs) {
  const std::set<ops::OpUse> distinct(needs.uses.begin(), needs.uses.end());
  Failures failures;
  std::map<Form, std::set<Op>> in_use;
  std::set<std::string> fallbacks;
  // A form that fails at one width is disabled at all widths, including those already checked, so
  // this repeats until there is no new failure.
  for (std::optional<size_t> known; known != failures.size();) {
    known = failures.size();
    in_use.clear();
    fallbacks.clear();
    // The cases of earlier ops call later ops, so the later ones are checked first.
    for (const ops::OpUse& use : distinct | std::views::reverse) {
      const Trial trial{use, needs.device, DtypeFor(use.op, needs.dtype)};
      const std::optional<Form> form = Settle(everyone, needs, trial, failures);
      const std::string causes = Describe(failures, trial);
      if (!form) {
        return absl::InternalError(absl::StrCat("Nothing is left to compute ", NameOf(use.op),
                                                " on this GPU: ", causes,
                                                ". The command check tests it further."));
      }
      in_use[*form].insert(use.op);
      if (!causes.empty())
        fallbacks.insert(absl::StrCat(NameOf(*form), " for ", NameOf(use.op), ", as ", causes));
    }
  }
  Facts facts;
  for (const std::string& line : fallbacks) facts.emplace_back("Fallback", line);
  for (const auto& [form, own] : in_use) {
    const auto name = [](std::string* text, Op op) { absl::StrAppend(text, NameOf(op)); };
    facts.emplace(facts.begin(), "Kernels",
                  absl::StrCat(NameOf(form), " for ", absl::StrJoin(own, ", ", name)));
  }
  return facts;
}

void ForgetTrials() {
  Passed::All().Clear();
  ops::RestoreForms();
}

}  // namespace tessera
