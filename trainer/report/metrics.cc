#include "trainer/report/metrics.h"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/format.h"

namespace tessera {
namespace {

// The terms that the progress line shows beside a loss.
std::string Accuracies(const std::map<std::string, double>& terms) {
  std::string text;
  if (terms.contains("reward_margin")) {
    text = absl::StrFormat("  margin %.3f", terms.at("reward_margin"));
  }
  for (const char* const name : {"reward_accuracy", "token_accuracy"}) {
    if (!terms.contains(name)) continue;
    absl::StrAppendFormat(&text, "  accuracy %.1f%%", 100 * terms.at(name));
  }
  return text;
}

}  // namespace

std::vector<std::string> DescribeScores(const Scores& scores) {
  std::vector<std::string> lines;
  for (const auto& [key, value] : scores) {
    const size_t slash = key.find('/');
    const std::string set = key.substr(0, slash) + ":";
    const bool is_new = lines.empty() || !lines.back().starts_with(set);
    absl::StrAppendFormat(is_new ? &lines.emplace_back(set) : &lines.back(), "%s%s %.4f",
                          is_new ? " " : "  ", key.substr(slash + 1), value);
  }
  return lines;
}

std::optional<double> PerplexityOf(const std::map<std::string, double>& terms) {
  const auto entropy = terms.find("cross_entropy");
  if (entropy == terms.end() || !std::isfinite(std::exp(entropy->second))) return std::nullopt;
  return std::exp(entropy->second);
}

nlohmann::ordered_json StepMetrics::ToJson() const {
  nlohmann::ordered_json line = {{"step", step}};
  if (loss) line["loss"] = *loss;
  for (const auto& [name, value] : terms) line.emplace(name, value);
  line["grad_norm"] = grad_norm;
  if (skipped) line["skipped"] = 1;
  line["learning_rate"] = learning_rate;
  line["step_seconds"] = seconds;
  line["samples_per_second"] = static_cast<double>(samples) / seconds;
  line["tokens_per_second"] = static_cast<double>(tokens) / seconds;
  line["tokens_seen"] = tokens_seen;
  line["epoch"] = epoch;
  line["peak_rss_bytes"] = peak_rss_bytes;
  line["parameter_bytes"] = parameter_bytes;
  line["gradient_bytes"] = gradient_bytes;
  line["optimizer_bytes"] = optimizer_bytes;
  line["activation_bytes"] = activation_bytes;
  line["peak_tensor_bytes"] = peak_tensor_bytes;
  if (peak_device_bytes) line["peak_device_bytes"] = *peak_device_bytes;
  if (mfu) line["mfu"] = *mfu;
  if (slowest) {
    line["slowest_rank"] = slowest->rank;
    line["slowest_rank_seconds"] = slowest->seconds;
  }
  line.update(ValidationToJson());
  for (const auto& [prompt, text] : generations) {
    line["generations"].push_back({{"prompt", prompt}, {"text", text}});
  }
  return line;
}

nlohmann::ordered_json StepMetrics::ValidationToJson() const {
  nlohmann::ordered_json line = nlohmann::ordered_json::object();
  if (validation_loss) line["validation_loss"] = *validation_loss;
  for (const auto& [name, value] : validation_terms) line.emplace("validation_" + name, value);
  if (const std::optional<double> perplexity = PerplexityOf(validation_terms)) {
    line["validation_perplexity"] = *perplexity;
  }
  for (const auto& [name, value] : scores) line.emplace(name, value);
  return line;
}

std::string ProgressLine::Next(const StepMetrics& metrics) {
  // About the mean of the last 20 steps, leaving out the first, which warms up.
  const auto steps = static_cast<double>(std::clamp<int64_t>(steps_seen_++, 1, 20));
  seconds_ += (metrics.seconds - seconds_) / steps;
  const auto width = static_cast<int>(absl::StrCat(last_step_).size());
  std::string validation;
  if (metrics.validation_loss) {
    validation = absl::StrFormat("  validation loss %.4f", *metrics.validation_loss);
    if (const std::optional<double> perplexity = PerplexityOf(metrics.validation_terms)) {
      absl::StrAppendFormat(&validation, "  perplexity %.4g", *perplexity);
    }
    validation += Accuracies(metrics.validation_terms);
  }
  return absl::StrFormat(
      "step %*d/%d  %s%s  lr %.1e  grad norm %.3g  %s tokens/s%s  %s  %s left%s", width,
      metrics.step, last_step_,
      metrics.loss ? absl::StrFormat("loss %.4f", *metrics.loss) : "no target",
      Accuracies(metrics.terms), metrics.learning_rate, metrics.grad_norm,
      FormatCount(std::llround(static_cast<double>(metrics.tokens) / seconds_)),
      metrics.mfu ? absl::StrFormat("  MFU %.1f%%", 100 * *metrics.mfu * metrics.seconds / seconds_)
                  : "",
      FormatBytes(metrics.peak_device_bytes.value_or(metrics.peak_rss_bytes)),
      FormatDuration(seconds_ * static_cast<double>(last_step_ - metrics.step)), validation);
}

int64_t PeakRssBytes() {
  // getrusage also counts the process that started this program, so it is only the fallback.
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (int64_t kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes << 10;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss << 10;
}

std::optional<double> PeakBFloat16Flops(std::string_view gpu) {
  if (absl::StrContains(gpu, "MIG")) return std::nullopt;
  // NVIDIA's nominal figures, without sparsity. The first match counts.
  for (const auto& [name, teraflops] : {std::pair{" A100", 312},
                                        {" H100 PCIe", 756},
                                        {" H100 NVL", 835},
                                        {" H100", 989},
                                        {" H200 NVL", 835},
                                        {" H200", 989},
                                        {" B200", 2250},
                                        {" L40S", 362}}) {
    if (absl::StrContains(gpu, name)) return teraflops * 1e12;
  }
  return std::nullopt;
}

}  // namespace tessera
