#include "trainer/job/choice_set.h"

#include <ATen/ATen.h>

#include <filesystem>
#include <utility>

#include "base/json.h"
#include "models/layers/loss.h"
#include "parallel/status.h"
#include "trainer/data/tokens/open_files.h"
#include "trainer/data/tokens/token_source.h"

namespace tessera {
namespace {

// For each target, the number of its example within its sample, and otherwise 0.
at::Tensor ExamplesOf(const Batch& batch) {
  return (batch.at("positions").eq(0).cumsum(1) - 1) * batch.at("targets").ne(kIgnoredTarget);
}

}  // namespace

absl::StatusOr<ChoiceSet> ChoiceSet::Open(std::string name, const std::string& file,
                                          int64_t sequence_length,
                                          std::optional<int64_t> vocab_size) {
  ChoiceSet set;
  set.name_ = std::move(name);
  TESSERA_ASSIGN_OR_RETURN(std::vector<TokenFile> files,
                           OpenTokenFiles({file}, {.vocab_size = vocab_size}));
  TESSERA_ASSIGN_OR_RETURN(set.source_,
                           MakeTokenSource(std::move(files), {.sequence_length = sequence_length,
                                                              .vocab_size = vocab_size,
                                                              .pack = true}));
  set.first_choices_ = {0};
  for (int64_t sample = 0; sample < set.source_->size(); ++sample) {
    TESSERA_ASSIGN_OR_RETURN(const Batch batch, set.source_->Read({sample, sample + 1}));
    set.first_choices_.push_back(set.first_choices_.back() +
                                 ExamplesOf(batch).max().item<int64_t>() + 1);
  }
  const std::string answers = std::filesystem::path(file).replace_extension(".questions.json");
  TESSERA_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(answers));
  json.at("gold").get_to(set.gold_);
  json.at("lengths").get_to(set.characters_);
  int64_t choices = 0;
  for (const std::vector<double>& question : set.characters_) choices += std::ssize(question);
  if (choices == set.first_choices_.back() && set.gold_.size() == set.characters_.size())
    return set;
  return BadInput(answers, " does not go with ", file, ". Delete their folder, which is a cache.");
}

absl::StatusOr<Scores> ChoiceSet::Score(Runner& runner, Loader& loader,
                                        const std::function<bool()>& should_cancel) const {
  TESSERA_ASSIGN_OR_RETURN(const at::Tensor losses, SumLosses(runner, loader, should_cancel));
  double right = 0;
  double right_by_character = 0;
  for (int64_t question = 0, first = 0; question < questions(); ++question) {
    const at::Tensor characters = at::tensor(characters_[question], at::kDouble);
    const at::Tensor own = losses.narrow(0, first, characters.numel());
    first += characters.numel();
    if (own.argmin().item<int64_t>() == gold_[question]) ++right;
    if ((own / characters).argmin().item<int64_t>() == gold_[question]) ++right_by_character;
  }
  const auto count = static_cast<double>(questions());
  return Scores{{name_ + "/acc", right / count}, {name_ + "/acc_norm", right_by_character / count}};
}

absl::StatusOr<at::Tensor> ChoiceSet::SumLosses(Runner& runner, Loader& loader,
                                                const std::function<bool()>& should_cancel) const {
  const at::Tensor firsts = at::tensor(first_choices_);
  at::Tensor sums = at::zeros({first_choices_.back()}, at::kDouble);
  const int64_t size = source_->size();
  for (int64_t position = 0; position < size; position += loader.batch_size()) {
    if (should_cancel && should_cancel()) return absl::CancelledError();
    TESSERA_ASSIGN_OR_RETURN(std::vector<MicroBatch> batches,
                             loader.Read(position, size, /*step=*/0));
    for (MicroBatch& batch : batches) batch.wants_token_losses = true;
    const Tensors losses = runner.Predict(batches);
    for (size_t i = 0; i < batches.size(); ++i) {
      if (!losses[i].defined()) continue;
      const at::Tensor choices =
          firsts.narrow(0, position + batches[i].first_sample, losses[i].size(0)).unsqueeze(1) +
          ExamplesOf(batches[i].tensors);
      sums.index_add_(0, choices.flatten(), losses[i].to(sums.options()).flatten());
    }
  }
  runner.data_group().AllReduce(sums);
  runner.engine().groups().pipeline.AllReduce(sums);
  return sums;
}

}  // namespace tessera
