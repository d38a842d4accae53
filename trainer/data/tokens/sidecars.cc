#include "trainer/data/tokens/sidecars.h"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/data/cached_index.h"
#include "trainer/data/lines.h"
#include "trainer/data/tokens/formats.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A sidecar's name is the token file's, with its extension replaced by one of these.
constexpr const char* kMask = ".mask.npy";
constexpr const char* kStarts = ".starts.npy";
constexpr const char* kInfo = ".info.json";
constexpr const char* kMegatronIndex = ".idx";
constexpr const char* kOlmoSpans = ".csv.gz";

// The prefixes of OLMo-core's file names.
constexpr std::string_view kOlmoTokens = "token_ids";
constexpr std::string_view kOlmoMask = "labels_mask";

std::optional<std::string> IfThere(const fs::path& path) {
  return Exists(path) ? std::optional(path.string()) : std::nullopt;
}

std::optional<std::string> Beside(const std::string& name, const char* extension) {
  return IfThere(fs::path(name).replace_extension(extension));
}

std::optional<std::string> FindOlmoMask(const fs::path& name, const TokenFileOptions& options) {
  const std::string own = name.filename();
  if (!options.olmo_label_masks || !own.starts_with(kOlmoTokens)) return std::nullopt;
  return IfThere(name.parent_path() / absl::StrCat(kOlmoMask, own.substr(kOlmoTokens.size())));
}

absl::Status Mismatch(const std::string& companion, const TokenFile& file) {
  return BadInput(companion, " does not go with the ", file.tokens.size(), " tokens of ",
                  file.name(), ". Write both again.");
}

// Returns the path beside which to look for sidecars: `name`, or with `follow_links` its target, if
// `name` is a symbolic link that has no sidecars of its own.
std::string SidecarBase(const std::string& name, const TokenFileOptions& options) {
  std::error_code error;
  if (!options.follow_links || !fs::is_symlink(name, error) || Beside(name, kMask) ||
      Beside(name, kStarts) || Beside(name, kMegatronIndex) || FindOlmoMask(name, options)) {
    return name;
  }
  const fs::path target = fs::canonical(name, error);
  return error ? name : target.string();
}

// Rejects values other than 0 and 1. Labels in the style of transformers, with -100 for no target,
// would otherwise all count as true.
absl::Status CheckIsMask(const TokenArray& mask) {
  for (const Range spot : SpotChecks(mask.size(), kChunkValues / 16)) {
    TESSERA_ASSIGN_OR_RETURN(const std::vector<int64_t> values, mask.Read(spot));
    const auto other = std::ranges::find_if(values, [](int64_t x) { return x != 0 && x != 1; });
    if (other == values.end()) continue;
    return BadInput(mask.file().name(), " is no label mask: it has the value ", *other,
                    ", but must have 1 for a target and 0 otherwise.");
  }
  return absl::OkStatus();
}

// OLMo-core's mask has no header, and one byte for each token.
absl::Status AddMask(const std::string& name, bool may_lack_header, TokenFile& file) {
  TESSERA_ASSIGN_OR_RETURN(const DataFile opened, DataFile::Open(name));
  TESSERA_ASSIGN_OR_RETURN(const std::string head, opened.ReadHead(kMagicBytes));
  TokenArray mask(opened, 0, opened.size(), {});
  if (!may_lack_header || IsNumpy(head)) {
    TESSERA_ASSIGN_OR_RETURN(mask, ParseNumpy(opened));
  }
  if (mask.size() != file.tokens.size()) return Mismatch(name, file);
  file.mask = mask;
  return absl::OkStatus();
}

absl::Status AddStarts(const std::string& name, TokenFile& file) {
  TESSERA_ASSIGN_OR_RETURN(const DataFile opened, DataFile::Open(name));
  TESSERA_ASSIGN_OR_RETURN(const TokenArray starts, ParseNumpy(opened));
  if (starts.size() == 0) return Mismatch(name, file);
  TESSERA_ASSIGN_OR_RETURN(const int64_t end, starts.At(starts.size() - 1));
  if (end != file.tokens.size()) return Mismatch(name, file);
  file.examples = {opened, starts.size() - 1,
                   [starts](Range examples) { return starts.Read(examples); }};
  return absl::OkStatus();
}

// Each line of the CSV file begins with an example's start and end, as token offsets.
absl::StatusOr<std::vector<int64_t>> ReadOlmoSpans(const std::string& name) {
  std::vector<int64_t> starts = {0};
  TESSERA_RETURN_IF_ERROR(ForEachLine(name, [&](const Line& line) {
    if (line.text.empty()) return absl::OkStatus();
    const std::vector<std::string_view> cells = absl::StrSplit(line.text, absl::MaxSplits(',', 2));
    Range span;
    if (cells.size() < 2 || !absl::SimpleAtoi(cells[0], &span.begin) ||
        !absl::SimpleAtoi(cells[1], &span.end) || span.begin != starts.back()) {
      return line.Error("This line must be \"", starts.back(),
                        ",END\", the span of the next example. With data.pack false, this file is "
                        "not read.");
    }
    starts.push_back(span.end);
    return absl::OkStatus();
  }));
  return starts;
}

absl::Status AddOlmoSpans(const std::string& name, TokenFile& file) {
  TESSERA_ASSIGN_OR_RETURN(const DataFile opened, DataFile::Open(name));
  TESSERA_ASSIGN_OR_RETURN(const CachedIndex starts,
                           CachedIndex::Of(opened, "spans", [&] { return ReadOlmoSpans(name); }));
  if (starts.values().back() != file.tokens.size()) return Mismatch(name, file);
  file.examples = {opened, std::ssize(starts.values()) - 1, [starts](Range examples) {
                     return starts.values().slice(examples.begin, examples.size()).vec();
                   }};
  return absl::OkStatus();
}

}  // namespace

bool IsSidecar(const std::string& name) {
  if (name.ends_with(kMask) || name.ends_with(kStarts) || name.ends_with(kInfo) ||
      name.ends_with(kMegatronIndex)) {
    return true;
  }
  const std::string own = fs::path(name).filename();
  return own.starts_with(kOlmoMask) || (own.starts_with(kOlmoTokens) && own.ends_with(kOlmoSpans));
}

std::optional<std::string> FindMegatronIndex(const std::string& name,
                                             const TokenFileOptions& options) {
  return name.ends_with(".bin") ? Beside(SidecarBase(name, options), kMegatronIndex) : std::nullopt;
}

bool HasChatSidecars(const std::string& given, const TokenFileOptions& options) {
  if (absl::EndsWithIgnoreCase(given, ".txt")) return false;
  const std::string name = SidecarBase(given, options);
  const bool is_olmo = FindOlmoMask(name, options).has_value();
  return (is_olmo || Beside(name, kMask)) &&
         (Beside(name, kStarts) || FindMegatronIndex(name, options) ||
          (is_olmo && Beside(name, kOlmoSpans)));
}

absl::StatusOr<std::optional<TokenInfo>> FindTokenInfo(const std::string& name,
                                                       const TokenFileOptions& options) {
  const std::optional<std::string> file = Beside(SidecarBase(name, options), kInfo);
  if (!file || absl::EndsWithIgnoreCase(name, ".txt")) return std::nullopt;
  return TokenInfo::Read(*file);
}

absl::Status AddSidecars(TokenFile& file, const TokenFileOptions& options) {
  const std::string home = SidecarBase(file.name(), options);
  const std::optional<std::string> own_mask = Beside(home, kMask);
  const std::optional<std::string> olmo_mask = FindOlmoMask(home, options);
  if (const std::optional<std::string>& mask = own_mask ? own_mask : olmo_mask) {
    TESSERA_RETURN_IF_ERROR(AddMask(*mask, /*may_lack_header=*/!own_mask, file));
    if (options.check_content) TESSERA_RETURN_IF_ERROR(CheckIsMask(file.mask.value()));
  }
  if (const std::optional<std::string> name = Beside(home, kStarts)) {
    TESSERA_ASSIGN_OR_RETURN(const std::optional<TokenInfo> info, FindTokenInfo(home, options));
    file.has_pairs = info && info->kind == TokenInfo::Kind::kPairs;
    return AddStarts(*name, file);
  }
  const std::optional<std::string> spans =
      olmo_mask && options.may_pack ? Beside(home, kOlmoSpans) : std::nullopt;
  return spans ? AddOlmoSpans(*spans, file) : absl::OkStatus();
}

}  // namespace tessera
