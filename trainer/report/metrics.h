// The metrics of each training step. Counts and rates are the whole job's, and memory figures are
// the maximum over the ranks.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera {

// Prompts, each with the text that the model has added to it.
using Generations = std::vector<std::pair<std::string, std::string>>;

// The results of the named validation and choice sets, such as "wiki/loss".
using Scores = std::map<std::string, double>;

// A line for each set, such as "wiki: bits_per_byte 1.0312  loss 2.9101".
std::vector<std::string> DescribeScores(const Scores& scores);

// The exponential of the term "cross_entropy", if there is one and the result is finite.
std::optional<double> PerplexityOf(const std::map<std::string, double>& terms);

struct StepMetrics {
  int64_t step = 0;
  bool skipped = false;
  std::optional<double> loss;  // Unset if the step had no target.
  std::map<std::string, double> terms;
  double grad_norm = 0;
  double learning_rate = 0;
  double seconds = 0;
  int64_t samples = 0;
  int64_t tokens = 0;  // Without padding.
  int64_t tokens_seen = 0;
  double epoch = 0;
  int64_t peak_rss_bytes = 0;
  int64_t parameter_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t optimizer_bytes = 0;
  int64_t activation_bytes = 0;
  int64_t peak_tensor_bytes = 0;
  std::optional<int64_t> peak_device_bytes;
  std::optional<double> mfu;  // From 0 to 1.
  std::optional<double> validation_loss;
  std::map<std::string, double> validation_terms;
  Scores scores;
  Generations generations;
  struct Slowest {
    int rank;
    double seconds;  // How much longer than it another rank has waited for its peers, at most.
  };
  std::optional<Slowest> slowest;  // Unset in a job of one rank.

  // ToJson is a line of metrics.jsonl. ValidationToJson has only its validation's numbers.
  nlohmann::ordered_json ToJson() const;
  nlohmann::ordered_json ValidationToJson() const;
};

// Turns each step's metrics into the progress line, with its rate smoothed over recent steps.
class ProgressLine {
 public:
  explicit ProgressLine(int64_t last_step) : last_step_(last_step) {}

  std::string Next(const StepMetrics& metrics);

 private:
  int64_t last_step_;
  int64_t steps_seen_ = 0;
  double seconds_ = 0;
};

// The most memory that this process has had resident.
int64_t PeakRssBytes();

// A GPU's peak dense bfloat16 FLOP/s, by the name that its driver reports, if it is known.
std::optional<double> PeakBFloat16Flops(std::string_view gpu);

}  // namespace tessera
