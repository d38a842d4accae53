// Multiple-choice questions, scored as lm-evaluation-harness scores them. The model's answer is the
// choice with the highest log-likelihood after the question or, for "acc_norm", the highest for
// each of its characters.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/loader.h"
#include "trainer/job/runner.h"
#include "trainer/report/metrics.h"

namespace tessera {

class ChoiceSet {
 public:
  // `file` is a token file from tools/tokenizing/choice_files.py, with an example for each choice.
  static absl::StatusOr<ChoiceSet> Open(std::string name, const std::string& file,
                                        int64_t sequence_length, std::optional<int64_t> vocab_size);

  const std::string& name() const { return name_; }
  int64_t questions() const { return std::ssize(gold_); }
  const std::shared_ptr<const BatchSource>& source() const { return source_; }  // It is packed.

  // `loader` reads source(). `should_cancel` is that of Runner::Evaluate. A collective.
  absl::StatusOr<Scores> Score(Runner& runner, Loader& loader,
                               const std::function<bool()>& should_cancel) const;

 private:
  // Each choice's cross-entropy, summed over its tokens: [choices], in float64.
  absl::StatusOr<at::Tensor> SumLosses(Runner& runner, Loader& loader,
                                       const std::function<bool()>& should_cancel) const;

  std::string name_;
  std::shared_ptr<const BatchSource> source_;
  std::vector<int64_t> first_choices_;           // Of each sample, and then the number of choices.
  std::vector<int64_t> gold_;                    // By question.
  std::vector<std::vector<double>> characters_;  // By question and choice.
};

}  // namespace tessera
