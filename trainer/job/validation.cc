#include "trainer/job/validation.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <iterator>
#include <numbers>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "parallel/status.h"
#include "trainer/data/tokens/token_bytes.h"

namespace tessera {
namespace {

constexpr const char* kBitsPerByte = "bits_per_byte";

absl::Status CheckSet(const char* field, const auto& set, std::set<std::string>& taken) {
  const std::string& name = set.name();
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
  };
  if (name.empty() || !std::ranges::all_of(name, is_plain)) {
    return BadInput(field, " has the name \"", name,
                    "\", but a name is made of letters, digits, _, - and a full stop.");
  }
  if (!taken.insert(name).second) return BadInput(field, " has the name \"", name, "\" twice.");
  return set.files().empty() ? BadInput(field, " has no files for \"", name, "\".")
                             : absl::OkStatus();
}

absl::Status CheckSets(const config::Data& data, const Model& model) {
  std::set<std::string> names;
  for (const config::ValidationSet& set : data.validation_sets()) {
    if (data.has_custom()) return BadInput("data.validation_sets does not go with data.custom.");
    TESSERA_RETURN_IF_ERROR(CheckSet("data.validation_sets", set, names));
  }
  for (const config::ChoiceSet& set : data.choice_sets()) {
    if (!model.generates())
      return BadInput("data.choice_sets is set, but the model scores no text.");
    TESSERA_RETURN_IF_ERROR(CheckSet("data.choice_sets", set, names));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Validation::Sources> Validation::Sources::Open(const config::Config& config,
                                                              const Registry& registry,
                                                              const Model& model,
                                                              SourceRequest request) {
  TESSERA_RETURN_IF_ERROR(CheckSets(config.data(), model));
  request.validation = true;
  Sources sources;
  config::Data data = config.data();
  // With no files, the main data would be the built-in bytes, which do not suit a tokenizer.
  const bool has_only_sets = request.has_tokenizer && data.validation_files().empty() &&
                             !data.has_custom() &&
                             data.validation_sets_size() + data.choice_sets_size() > 0;
  if (!has_only_sets) {
    TESSERA_ASSIGN_OR_RETURN(sources.main, registry.MakeSource(config.model(), request));
  }
  request.data = &data;
  for (const config::ValidationSet& set : config.data().validation_sets()) {
    *data.mutable_validation_files() = set.files();
    Registry::SourceOrError source = registry.MakeSource(config.model(), request);
    if (!source.ok()) {
      return BadInput(absl::StrReplaceAll(source.status().message(),
                                          {{"data.validation_files", "data.validation_sets"}}));
    }
    if (*source == nullptr)
      return BadInput("data.validation_sets is set, but the model reads none.");
    sources.sets.emplace_back(set.name(), *std::move(source));
  }
  for (const config::ChoiceSet& set : config.data().choice_sets()) {
    if (request.shapes_only) break;
    TESSERA_ASSIGN_OR_RETURN(
        ChoiceSet opened,
        ChoiceSet::Open(set.name(), set.files(0), data.sequence_length(), model.vocab_size()));
    sources.choices.push_back(std::move(opened));
  }
  return sources;
}

std::vector<const BatchSource*> Validation::Sources::WithLoss() const {
  std::vector<const BatchSource*> all;
  if (main) all.push_back(main.get());
  for (const auto& [name, source] : sets) all.push_back(source.get());
  return all;
}

std::vector<const BatchSource*> Validation::Sources::All() const {
  std::vector<const BatchSource*> all = WithLoss();
  for (const ChoiceSet& set : choices) all.push_back(set.source().get());
  return all;
}

Validation::Validation(Sources sources, World& world, const Layout& layout,
                       const BatchOptions& options, const SideFiles& side_files)
    : sources_(std::move(sources)) {
  const auto add = [&](const std::shared_ptr<const BatchSource>& source) {
    loaders_[source.get()] = std::make_unique<Loader>(source, world, layout, options);
  };
  if (sources_.main) add(sources_.main);
  for (const auto& [name, source] : sources_.sets) add(source);
  if (const auto tokenizer = side_files.find("tokenizer.json");
      !empty() && tokenizer != side_files.end()) {
    token_bytes_ = TokenBytesOf(tokenizer->second);
  }
  for (const ChoiceSet& set : sources_.choices) add(set.source());
}

std::vector<FileSet> Validation::Files() const {
  std::vector<FileSet> files;
  for (const BatchSource* const source : sources_.All()) {
    std::ranges::move(source->Files(), std::back_inserter(files));
  }
  return files;
}

absl::StatusOr<Validation::Result> Validation::Run(Runner& runner,
                                                   const std::function<bool()>& should_cancel,
                                                   const Complete& complete) {
  Result result;
  if (sources_.main) {
    TESSERA_ASSIGN_OR_RETURN(result.losses,
                             Evaluate(*sources_.main, runner, should_cancel, complete));
  }
  for (const auto& [name, source] : sources_.sets) {
    TESSERA_ASSIGN_OR_RETURN(const Losses losses,
                             Evaluate(*source, runner, should_cancel, complete));
    if (losses.primary) result.scores[name + "/loss"] = *losses.primary;
    if (!losses.terms.contains(kBitsPerByte)) continue;
    result.scores[absl::StrCat(name, "/", kBitsPerByte)] = losses.terms.at(kBitsPerByte);
  }
  for (const ChoiceSet& set : sources_.choices) {
    TESSERA_ASSIGN_OR_RETURN(Scores scores,
                             set.Score(runner, *loaders_.at(set.source().get()), should_cancel));
    result.scores.merge(scores);
  }
  return result;
}

absl::StatusOr<Losses> Validation::Evaluate(const BatchSource& source, Runner& runner,
                                            const std::function<bool()>& should_cancel,
                                            const Complete& complete) {
  const bool are_bytes = source.tokens_are_bytes();
  const bool knows_bytes = are_bytes || !token_bytes_.empty();
  const auto bytes_of = [&](int64_t id) -> int64_t {
    if (are_bytes) return 1;
    return id < std::ssize(token_bytes_) ? token_bytes_[id] : 0;
  };
  int64_t targets = 0;
  int64_t bytes = 0;
  const auto count = [&](std::vector<MicroBatch>& batches) {
    for (const MicroBatch& batch : batches) {
      if (!knows_bytes || !batch.tensors.contains("targets")) break;
      const at::Tensor ids = batch.tensors.at("targets").to(at::kLong).contiguous();
      for (const int64_t id : at::IntArrayRef(ids.data_ptr<int64_t>(), ids.numel())) {
        if (id < 0) continue;
        ++targets;
        bytes += bytes_of(id);
      }
    }
    return complete(batches);
  };
  TESSERA_ASSIGN_OR_RETURN(Losses losses,
                           runner.Evaluate(*loaders_.at(&source), should_cancel, count));
  if (!knows_bytes || !losses.terms.contains("cross_entropy")) return losses;
  const at::Tensor all = at::tensor({targets, bytes}).to(at::kDouble);
  runner.data_group().AllReduce(all);
  if (all[1].item<double>() == 0) return losses;
  losses.terms[kBitsPerByte] =
      losses.terms["cross_entropy"] * (all[0] / all[1]).item<double>() / std::numbers::ln2;
  return losses;
}

}  // namespace tessera
