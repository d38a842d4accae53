// All that a job evaluates on: its validation data, the named validation sets, and the
// multiple-choice sets.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "trainer/checkpoint/model_folder.h"
#include "trainer/data/loader.h"
#include "trainer/job/choice_set.h"
#include "trainer/job/runner.h"
#include "trainer/registry.h"
#include "trainer/report/metrics.h"

namespace tessera {

class Validation {
 public:
  struct Sources {
    static absl::StatusOr<Sources> Open(const config::Config& config, const Registry& registry,
                                        const Model& model, SourceRequest request);

    std::vector<const BatchSource*> WithLoss() const;  // All but the choice sets.
    std::vector<const BatchSource*> All() const;

    std::shared_ptr<const BatchSource> main;  // May be null.
    std::vector<std::pair<std::string, std::shared_ptr<const BatchSource>>> sets;
    std::vector<ChoiceSet> choices;
  };

  struct Result {
    Losses losses;  // Of the main data, with the term "bits_per_byte" if that is known.
    Scores scores;  // Of the others.
  };

  // `side_files` may have the model's tokenizer.
  Validation(Sources sources, World& world, const Layout& layout, const BatchOptions& options,
             const SideFiles& side_files);

  const Sources& sources() const { return sources_; }
  bool empty() const { return loaders_.empty(); }
  std::vector<FileSet> Files() const;

  // The callbacks are those of Runner::Evaluate. A collective.
  using Complete = std::function<absl::Status(std::vector<MicroBatch>&)>;
  absl::StatusOr<Result> Run(Runner& runner, const std::function<bool()>& should_cancel,
                             const Complete& complete);

 private:
  absl::StatusOr<Losses> Evaluate(const BatchSource& source, Runner& runner,
                                  const std::function<bool()>& should_cancel,
                                  const Complete& complete);

  Sources sources_;
  std::map<const BatchSource*, std::unique_ptr<Loader>> loaders_;
  std::vector<int32_t> token_bytes_;  // By id. Empty if the tokenizer is unknown.
};

}  // namespace tessera
