#include "trainer/config/merged_config.h"

#include <google/protobuf/util/field_mask_util.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <regex>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/config/field_locations.h"
#include "trainer/config/hints.h"
#include "trainer/config/messages.h"
#include "trainer/config/text_proto.h"

namespace tessera {
namespace {

const Schema& ConfigSchema() {
  static const auto* const schema = new Schema(ListFields(*config::Config::descriptor()));
  return *schema;
}

// Returns the line to blame for a parse error, and a message that says what is wrong there.
std::pair<int, std::string> Explain(const ParseError& error,
                                    const std::vector<FieldLocation>& locations) {
  const auto after = std::ranges::find_if(locations, [&](const FieldLocation& location) {
    return std::tie(location.line, location.column) >= std::tie(error.line, error.column);
  });
  std::string message = error.message;
  if (!message.ends_with('.')) message += '.';
  if (absl::StrContains(message, "non ascii")) {
    return {error.line,
            "Outside strings and comments only ASCII may be used. Is a quote, dash or space "
            "typographic?"};
  }
  if (message.ends_with("got: /.")) {
    return {error.line, "A comment starts with #, and a path needs quotes."};
  }
  if (absl::StrContains(message, "control characters")) return {error.line, message};
  if (message.starts_with("Expected identifier, got: .")) {
    return {error.line, "The text ends where a closing } is missing."};
  }
  if (after == locations.begin()) return {error.line, message};

  const FieldLocation& last = *std::prev(after);
  const auto known = ConfigSchema().find(last.path);
  const bool is_ours = absl::StrContains(message, config::Config::descriptor()->file()->package());
  if (absl::StrContains(message, "has no field named") && is_ours) {
    return {last.line, absl::StrCat("There is no field ", last.path, ". ",
                                    HintForUnknownField(ConfigSchema(), last.path))};
  }
  if (absl::StrContains(message, "leading zero")) return {error.line, last.path + ": " + message};
  if (absl::StrContains(message, "specified multiple times")) {
    return {last.line, absl::StrCat(last.path, " is given twice.")};
  }
  if (message.starts_with("Expected identifier, got")) {
    return {error.line, absl::StrCat("After ", last.path, ": ", message)};
  }
  return {last.line,
          absl::StrCat(last.path, ": ", message,
                       known == ConfigSchema().end() ? "" : " " + HintForValue(*known->second))};
}

// The full path of the field whose path is `name`, or else the shortest that ends with `name`.
std::optional<std::string> FullPath(const std::string& name) {
  if (ConfigSchema().contains(name)) return name;
  std::optional<std::string> found;
  for (const auto& [path, field] : ConfigSchema()) {
    const bool is_shorter =
        !found || std::ranges::count(path, '.') < std::ranges::count(*found, '.');
    if (is_shorter && path.ends_with("." + name)) found = path;
  }
  return found;
}

}  // namespace

absl::Status MergedConfig::MergeText(std::string_view text, const std::string& origin) {
  return Merge(text, origin, /*has_lines=*/false);
}

absl::Status MergedConfig::MergeFile(const std::string& file) {
  TESSERA_ASSIGN_OR_RETURN(const std::string text, ReadFileWhole(file, kMaxTextProtoBytes));
  return Merge(text, file, /*has_lines=*/true);
}

absl::Status MergedConfig::Merge(std::string_view raw, const std::string& origin, bool has_lines) {
  TESSERA_ASSIGN_OR_RETURN(const std::string text, Normalize(raw, origin));
  const auto place = [&](int line) {
    return has_lines ? absl::StrCat(origin, ":", std::max(line, 0) + 1) : origin;
  };
  const std::vector<FieldLocation> locations = FindFieldLocations(text);

  config::Config overlay;
  if (const std::optional<ParseError> error = ParseTextProto(text, overlay)) {
    const auto [line, message] = Explain(*error, locations);
    return BadInput(place(line), ": ", message);
  }
  // An empty list leaves no trace in `overlay`, but it replaces a list too.
  for (const FieldLocation& location : locations) ClearList(config_, location.path);
  MergeOver(overlay, config_);
  // In reverse, so that a list's location is that of its first entry.
  for (const FieldLocation& location : std::views::reverse(locations)) {
    places_[location.path] = place(location.line);
  }
  return absl::OkStatus();
}

void MergedConfig::MergeUnder(config::Config base, const std::string& origin) {
  for (const auto& [path, place] : places_) ClearList(base, path);
  for (const auto& [path, value] : Flatten(base)) {
    places_.try_emplace(path.substr(0, path.find('[')), origin);
  }
  MergeOver(config_, base);
  config_ = std::move(base);
}

void MergedConfig::Clear(const std::string& path) {
  google::protobuf::FieldMask mask;
  mask.add_paths(path);
  google::protobuf::util::FieldMaskUtil::MergeOptions replacing;
  replacing.set_replace_repeated_fields(true);
  google::protobuf::util::FieldMaskUtil::MergeMessageTo(config::Config(), mask, replacing,
                                                        &config_);
  places_.erase(path);
}

std::string MergedConfig::WhereSet(const std::string& path) const {
  const auto place = places_.find(path);
  return place == places_.end() ? "" : place->second;
}

absl::Status MergedConfig::Locate(const absl::Status& status) const {
  if (status.ok()) return status;
  // Matches what may be a field's path: a word at the very start, or words joined by dots.
  const std::regex name(R"(^[a-z_]{1,40}(?= )|\b[a-z_][a-z_0-9]{0,39}(?:\.[a-z_0-9]{1,40}){1,8})");
  const std::string text(status.message());
  const std::map<std::string, std::string> values = Flatten(config_);
  const auto is_users_text = [&](const std::string& words) {
    return absl::StrContains(words, '.') && std::ranges::any_of(values, [&](const auto& entry) {
             return absl::StrContains(entry.second, words);
           });
  };
  std::string place;
  std::string message;
  size_t copied = 0;
  for (std::sregex_iterator match(text.begin(), text.end(), name), end; match != end; ++match) {
    const std::optional<std::string> path = FullPath(match->str());
    const bool is_in_file_name = match->position() > 0 && text[match->position() - 1] == '/';
    if (!path || is_in_file_name || is_users_text(match->str())) continue;
    if (place.empty()) place = WhereSet(*path);
    absl::StrAppend(&message, text.substr(copied, match->position() - copied), *path);
    copied = match->position() + match->length();
  }
  return {status.code(),
          absl::StrCat(Printable(place), place.empty() ? "" : ": ", message, text.substr(copied))};
}

}  // namespace tessera
