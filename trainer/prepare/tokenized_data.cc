#include "trainer/prepare/tokenized_data.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <iterator>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "parallel/agree.h"
#include "parallel/bounds.h"
#include "parallel/status.h"
#include "trainer/data/tokens/open_files.h"
#include "trainer/data/tokens/sidecars.h"
#include "trainer/families/data_files.h"
#include "trainer/prepare/chat_files.h"
#include "trainer/prepare/helper.h"
#include "trainer/prepare/shared_folder.h"

namespace tessera {
namespace {

using Names = std::vector<std::string>;
using PatternList = google::protobuf::RepeatedPtrField<std::string>;

// Consecutive files of a list that are all untokenized, and become one token file, or all tokens.
struct FileRun {
  bool is_untokenized;
  Names names;
};

// The first rank's files, as only it tokenizes. A bad pattern gives none, and is left for the job
// to report.
std::vector<FileRun> ListRuns(const Group& group, const PatternList& patterns) {
  std::vector<std::pair<std::string, bool>> files;
  if (group.rank() == 0) {
    for (const std::string& name :
         FindDataFiles({patterns.begin(), patterns.end()}).value_or(Names())) {
      files.emplace_back(name, IsUntokenized(name));
    }
    if (std::ranges::none_of(files, [](const auto& file) { return file.second; })) files.clear();
  }
  files = Json::parse(BroadcastText(group, DumpJson(Json(files)), 0));
  std::vector<FileRun> runs;
  for (const auto& [name, is_untokenized] : files) {
    if (runs.empty() || runs.back().is_untokenized != is_untokenized)
      runs.push_back({is_untokenized});
    runs.back().names.push_back(name);
  }
  return runs;
}

class DataTokenizer {
 public:
  DataTokenizer(World& world, const config::Data& data, const SideFiles& side_files)
      : world_(world), side_files_(side_files), field_(data.field()) {}

  // Rewrites `patterns`, and returns whether all their files were untokenized.
  absl::StatusOr<bool> Replace(PatternList& patterns, double validation_share) {
    const std::vector<FileRun> runs = ListRuns(world_.Everyone(), patterns);
    if (!runs.empty()) patterns.Clear();
    for (const auto& [is_untokenized, names] : runs) {
      if (!is_untokenized) {
        patterns.Add(names.begin(), names.end());
        continue;
      }
      TESSERA_ASSIGN_OR_RETURN(*patterns.Add(), Tokenize(names, validation_share));
    }
    return runs.size() == 1;
  }

  // Rewrites the set's files to one token file, with an example for each choice.
  absl::Status Replace(config::ChoiceSet& set, int64_t max_length) {
    const auto find = [&]() -> absl::StatusOr<std::string> {
      const absl::StatusOr<Names> files = FindDataFiles({set.files().begin(), set.files().end()});
      if (!files.ok()) return BadInput("data.choice_sets: ", files.status().message());
      return DumpJson(Json(*files));
    };
    TESSERA_ASSIGN_OR_RETURN(const std::string files, FromFirstRank(world_.Everyone(), find));
    TESSERA_ASSIGN_OR_RETURN(const Json reply, AskHelper(world_.Everyone(),
                                                         {{"command", "choices"},
                                                          {"files", Json::parse(files)},
                                                          {"cache", CacheFolder() / "tokens"},
                                                          {"max_questions", set.max_questions()},
                                                          {"max_length", max_length}},
                                                         side_files_));
    const std::filesystem::path tokens = reply.at("tokens").get<std::string>();
    TESSERA_ASSIGN_OR_RETURN(const std::filesystem::path folder,
                             ShareFolder(world_, tokens.parent_path(), CacheFolder()));
    set.clear_files();
    set.add_files(folder / tokens.filename());
    return absl::OkStatus();
  }

  const Names& held_out() const { return held_out_; }
  const Names& descriptions() const { return descriptions_; }

 private:
  absl::StatusOr<std::string> Tokenize(const Names& files, double validation_share) {
    TESSERA_ASSIGN_OR_RETURN(const Json reply, AskHelper(world_.Everyone(),
                                                         {{"command", "tokenize"},
                                                          {"files", files},
                                                          {"cache", CacheFolder() / "tokens"},
                                                          {"field", field_},
                                                          {"validation_share", validation_share}},
                                                         side_files_));
    const std::filesystem::path tokens = reply.at("tokens").get<std::string>();
    TESSERA_ASSIGN_OR_RETURN(const std::filesystem::path folder,
                             ShareFolder(world_, tokens.parent_path(), CacheFolder()));
    if (reply.contains("validation")) {
      held_out_.push_back(folder /
                          std::filesystem::path(reply["validation"].get<std::string>()).filename());
    }
    descriptions_.push_back(absl::StrCat(
        files[0], files.size() > 1 ? absl::StrCat(" and ", files.size() - 1, " more") : "",
        reply.value("cached", false) ? " (cached)" : ""));
    return folder / tokens.filename();
  }

  World& world_;
  const SideFiles& side_files_;
  std::string field_;
  Names held_out_;
  Names descriptions_;
};

absl::StatusOr<std::string> ReadTemplate(const std::string& file, const TokenizeOptions& options) {
  constexpr int64_t kMaxBytes = 1 << 20;
  if (options.is_own_run && !Exists(file)) return "";
  const absl::StatusOr<std::string> text = ReadFileWhole(file, kMaxBytes);
  if (!text.ok()) return BadInput("data.chat_template: ", text.status().message());
  if (text->empty()) return BadInput("data.chat_template: ", file, " is empty.");
  return std::string(absl::StripPrefix(*text, "\xEF\xBB\xBF"));
}

// Gathers the files' TokenInfo, as JSON for the other ranks.
absl::StatusOr<std::string> Summarize(const config::Data& data) {
  const Names training = FindTrainingFiles(data);
  Names names = training;
  std::ranges::move(FindDataFiles({data.validation_files().begin(), data.validation_files().end()})
                        .value_or(Names()),
                    std::back_inserter(names));
  Json all = {{"tokens", 0}, {"longest", 0}, {"example", ""}};
  std::set<int64_t> end_ids;
  for (size_t i = 0; i < names.size(); ++i) {
    TESSERA_ASSIGN_OR_RETURN(const std::optional<TokenInfo> info,
                             FindTokenInfo(names[i], {.follow_links = data.follow_links()}));
    if (!info) continue;
    if (info->kind == TokenInfo::Kind::kText) {
      all["shortest_text"] = std::min(info->tokens, all.value("shortest_text", info->tokens));
    } else {
      all["longest"] = std::max(all["longest"].get<int64_t>(), info->longest);
    }
    if (i >= training.size()) continue;
    all["tokens"] = all["tokens"].get<int64_t>() + info->tokens;
    if (all["example"].get_ref<const std::string&>().empty()) all["example"] = info->example;
    end_ids.insert(info->end_of_turn_ids.begin(), info->end_of_turn_ids.end());
    if (!info->chat_template) continue;
    if (all.emplace("template", *info->chat_template).first.value() != *info->chat_template) {
      return BadInput(
          names[i],
          " was tokenized with another chat template than an earlier training file, but "
          "a model can have only one. Tokenize them with the same.");
    }
  }
  all["end_ids"] = end_ids;
  return DumpJson(all);
}

absl::Status CheckHeldOutFiles(const config::Data& data, const TokenizeOptions& options) {
  if (!data.validation_files().empty() && data.validation_share() > 0) {
    return BadInput("data.validation_share and data.validation_files are both set. Leave one out.");
  }
  // The job would compare only the token files.
  const auto check = [&](const char* field, const PatternList& patterns) {
    Names names = FindDataFiles({patterns.begin(), patterns.end()}).value_or(Names());
    std::erase_if(names, std::not_fn(IsUntokenized));
    if (names.empty()) return absl::OkStatus();
    const absl::Status held_out =
        CheckHeldOut(names, {.data = &data, .trains = options.trains}).status();
    return held_out.ok() ? held_out : BadInput(field, ": ", held_out.message());
  };
  for (const config::ValidationSet& set : data.validation_sets()) {
    TESSERA_RETURN_IF_ERROR(check("data.validation_sets", set.files()));
  }
  return check("data.validation_files", data.validation_files());
}

absl::StatusOr<std::string> ReplaceAll(World& world, config::Data& data,
                                       const SideFiles& side_files,
                                       const TokenizeOptions& options) {
  TESSERA_RETURN_IF_ERROR(Agree(
      world.Everyone(), world.rank() == 0 ? CheckHeldOutFiles(data, options) : absl::OkStatus()));
  DataTokenizer tokenizer(world, data, side_files);
  std::vector<PatternList*> training = {data.mutable_files()};
  for (config::Source& source : *data.mutable_sources()) training.push_back(source.mutable_files());
  for (PatternList* const patterns : training) {
    if (patterns->empty() || (!options.trains && data.validation_share() == 0)) continue;
    TESSERA_ASSIGN_OR_RETURN(const bool was_untokenized,
                             tokenizer.Replace(*patterns, data.validation_share()));
    if (was_untokenized || data.validation_share() == 0) continue;
    TESSERA_RETURN_IF_ERROR(FromFirstRank(world.Everyone(), [&]() -> absl::StatusOr<std::string> {
                              TESSERA_RETURN_IF_ERROR(
                                  FindDataFiles({patterns->begin(), patterns->end()}).status());
                              return BadInput(
                                  "data.validation_share cannot divide token files. Give `tessera "
                                  "tokenize` --validation_share, and set data.validation_files.");
                            }).status());
  }
  TESSERA_RETURN_IF_ERROR(tokenizer.Replace(*data.mutable_validation_files(), 0).status());
  data.mutable_validation_files()->Add(tokenizer.held_out().begin(), tokenizer.held_out().end());
  for (config::ValidationSet& set : *data.mutable_validation_sets()) {
    TESSERA_RETURN_IF_ERROR(tokenizer.Replace(*set.mutable_files(), 0).status());
  }
  return absl::StrJoin(tokenizer.descriptions(), ", ");
}

}  // namespace

absl::StatusOr<DataSummary> TokenizeData(World& world, config::Data& data, SideFiles& side_files,
                                         const TokenizeOptions& options) {
  const Group everyone = world.Everyone();
  DataSummary summary;
  const bool has_tokenizer = HasTokenizer(side_files);
  if (has_tokenizer && data.has_chat_template()) {
    TESSERA_ASSIGN_OR_RETURN(const std::string text, FromFirstRank(everyone, [&] {
                               return ReadTemplate(WithHome(data.chat_template()), options);
                             }));
    if (!text.empty()) SetChatTemplate(side_files, text);
  }
  if (has_tokenizer && !data.has_custom()) {
    TESSERA_ASSIGN_OR_RETURN(summary.tokenized, ReplaceAll(world, data, side_files, options));
  }
  for (const auto& [field, is_set] : {std::pair{"data.chat_template", data.has_chat_template()},
                                      {"data.field", data.has_field()},
                                      {"data.validation_share", data.validation_share() > 0}}) {
    if (!is_set || !summary.tokenized.empty() || !options.trains) continue;
    return BadInput(field, " is for files that the trainer tokenizes, but ",
                    has_tokenizer ? "data.files matches none." : "the model has no tokenizer.");
  }
  for (config::ChoiceSet& set : *data.mutable_choice_sets()) {
    TESSERA_RETURN_IF_ERROR(
        CheckBounds({{"choice_sets.max_questions", set.max_questions(), 0, 1 << 30}}));
    if (!has_tokenizer || set.files().empty()) {
      return BadInput(
          "data.choice_sets needs ",
          has_tokenizer
              ? "files."
              : "a tokenizer, which comes with model.pretrained. See model.from_scratch.");
    }
    TESSERA_RETURN_IF_ERROR(
        DataTokenizer(world, data, side_files).Replace(set, data.sequence_length()));
  }
  if (!has_tokenizer) return summary;
  TESSERA_ASSIGN_OR_RETURN(const std::string text,
                           FromFirstRank(everyone, [&] { return Summarize(data); }));
  const Json all = Json::parse(text);
  summary.training_tokens = all["tokens"];
  summary.longest_example = all["longest"];
  summary.example = all["example"];
  if (all.contains("shortest_text")) summary.shortest_text = all["shortest_text"];
  if (all.contains("template")) SetChatTemplate(side_files, all["template"]);
  AddStopTokens(side_files, all["end_ids"]);
  return summary;
}

}  // namespace tessera
