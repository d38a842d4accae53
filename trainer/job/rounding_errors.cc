#include "trainer/job/rounding_errors.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"

namespace tessera {
namespace {

double Dot(const at::Tensor& a, const at::Tensor& b) {
  return a.flatten().dot(b.flatten()).item<double>();
}

}  // namespace

struct RoundingErrors::Verdict {
  std::string fault;  // Empty if there is none.
  bool is_unclear = false;
};

void RoundingErrors::StartStep(WholeTensors exact) {
  exact_ = std::move(exact);
  ++steps_;
  for (const auto& [name, tensor] : exact_) {
    sums_[name].elements = tensor.numel();
    sums_[name].exact_squares += Dot(tensor, tensor);
  }
}

void RoundingErrors::AddJittered(const WholeTensors& jittered) {
  ++draws_;
  for (const auto& [name, exact] : exact_) {
    const at::Tensor error = jittered.at(name) - exact;
    sums_[name].jitter_squares += Dot(error, error);
    sums_[name].jitter_projection_squares += std::pow(Dot(error, exact), 2);
  }
}

void RoundingErrors::AddActual(const WholeTensors& actual) {
  for (const auto& [name, exact] : exact_) {
    const at::Tensor error = actual.at(name).to(at::kDouble) - exact;
    sums_[name].error_squares += Dot(error, error);
    sums_[name].projection += Dot(error, exact);
  }
}

void RoundingErrors::UseJitterOf(const RoundingErrors& other) {
  draws_ = other.draws_;
  for (auto& [name, sums] : sums_) {
    sums.jitter_squares = other.sums_.at(name).jitter_squares;
    sums.jitter_projection_squares = other.sums_.at(name).jitter_projection_squares;
  }
}

std::map<std::string, std::string> RoundingErrors::FindFaults() const {
  const double mean_norm = MeanNorm();
  std::map<std::string, std::string> faults;
  for (const auto& [name, sums] : sums_) {
    if (Verdict verdict = Judge(sums, mean_norm); !verdict.fault.empty()) {
      faults[name] = std::move(verdict.fault);
    }
  }
  return faults;
}

int64_t RoundingErrors::CountUnclear() const {
  const double mean_norm = MeanNorm();
  return std::ranges::count_if(
      sums_, [&](const auto& entry) { return Judge(entry.second, mean_norm).is_unclear; });
}

// A correct run's error is about as large as the jitter's, and has heavy tails in small tensors.
// The terms in `roundoff_` cover what no jitter of the weights shows: the rounding of the result
// itself, and of terms that cancel, as in a gradient that is exactly 0.
RoundingErrors::Verdict RoundingErrors::Judge(const Sums& sums, double mean_norm) const {
  const double draws_per_step = static_cast<double>(draws_) / static_cast<double>(steps_);
  const double norm = std::sqrt(sums.exact_squares);
  const double noise = std::sqrt(sums.jitter_squares / draws_per_step);
  const double error = std::sqrt(sums.error_squares);
  const double unit = std::max(norm, 1e-3 * mean_norm);
  // As the noise nears the norm, the model no longer responds linearly to it, and the tails grow.
  const double growth = noise < unit ? 1 + noise / unit : 2;
  // Where the terms cancel entirely, as for a key's bias without RoPE, each is of the usual size.
  const double cancelled = norm < 1e-9 * mean_norm ? mean_norm : mean_norm / 20;
  const double bound = 8 * growth * noise + roundoff_ * (2 * norm + cancelled);
  if (std::isnan(error) || error > bound) {
    return {
        absl::StrFormat("off by %.1e, where %.1e could be rounding", error / unit, bound / unit)};
  }
  if (norm < unit) return {};
  if (noise > norm / 10) return {.is_unclear = true};

  // Dropping or doubling part of a sum changes the tensor's scale. Rounding errors point in all
  // directions, so they change the scale far less than their norm would allow.
  const double scale_error = sums.projection / sums.exact_squares;
  const double scale_noise =
      std::sqrt(sums.jitter_projection_squares / draws_per_step) / sums.exact_squares;
  const double scale_bound = 6 * scale_noise +
                             noise / norm / std::sqrt(static_cast<double>(sums.elements)) +
                             3 * roundoff_;
  if (std::abs(scale_error) > scale_bound) {
    return {absl::StrFormat("too %s by %.1e, where %.1e could be rounding",
                            scale_error < 0 ? "small" : "large", std::abs(scale_error),
                            scale_bound)};
  }
  return {};
}

// The mean norm of the gradients. The loss is left out, as it is a scalar in another unit.
double RoundingErrors::MeanNorm() const {
  double total = 0;
  double count = 0;
  for (const auto& [name, exact] : exact_) {
    if (exact.dim() == 0) continue;
    total += std::sqrt(sums_.at(name).exact_squares);
    ++count;
  }
  return total / std::max(count, 1.0);
}

}  // namespace tessera
