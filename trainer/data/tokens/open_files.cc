#include "trainer/data/tokens/open_files.h"

#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/data/tokens/formats.h"
#include "trainer/data/tokens/sidecars.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> Glob(const std::string& pattern) {
  glob_t found{};
  const absl::Cleanup free_found = [&] { globfree(&found); };
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_TILDE, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

// Like a shell's globstar, ** enters no hidden folder and follows no link. It matches only files.
void GlobAtAnyDepth(const std::string& pattern, std::set<std::string>& names) {
  std::error_code error;
  const size_t stars = pattern.starts_with("**/") ? 0 : ("." + pattern).find("/**/");
  if (stars == std::string::npos) {
    for (const std::string& name : Glob(pattern)) {
      if (!fs::is_directory(name, error)) names.insert(name);
    }
    return;
  }
  const std::string before = pattern.substr(0, stars);
  GlobAtAnyDepth(before + pattern.substr(stars + 3), names);
  for (const std::string& folder : Glob(before + "*")) {
    if (!fs::is_directory(fs::symlink_status(folder, error))) continue;
    const std::string escaped = absl::StrReplaceAll(
        folder, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}, {"~", "\\~"}});
    GlobAtAnyDepth(escaped + "/" + pattern.substr(stars), names);
  }
}

absl::StatusOr<std::vector<std::string>> Expand(const std::string& pattern) {
  std::error_code error;
  if (fs::exists(pattern, error)) return std::vector{pattern};  // Even with a [ in it.
  std::vector<std::string> names;
  if (absl::StrContains(pattern, "**")) {
    for (const std::string_view part : absl::StrSplit(pattern, '/')) {
      if (part == "**" || !absl::StrContains(part, "**")) continue;
      return BadInput("\"", pattern, R"(" has a ** within a name. Write it as in "a/**/*.txt".)");
    }
    std::set<std::string> found;
    GlobAtAnyDepth(pattern.ends_with("**") ? pattern + "/*" : pattern, found);
    names.assign(found.begin(), found.end());
  } else {
    names = Glob(pattern);
  }
  if (names.empty()) {
    return BadInput("No file matches \"", pattern, "\"",
                    pattern.starts_with('/') || pattern.starts_with('~')
                        ? ""
                        : " in " + fs::current_path(error).string(),
                    ".");
  }
  if (!std::ranges::all_of(names, IsSidecar)) std::erase_if(names, IsSidecar);
  std::ranges::sort(names);  // By bytes: the locale may differ between hosts.
  return names;
}

absl::StatusOr<TokenFile> Parse(const DataFile& file, std::string_view head,
                                const TokenFileOptions& options) {
  if (IsNumpy(head)) {
    TESSERA_ASSIGN_OR_RETURN(const TokenArray tokens, ParseNumpy(file));
    if (tokens.type().is_bool) {
      return BadInput(
          file.name(),
          " holds booleans, and not tokens. The label mask of NAME.npy goes into NAME.mask.npy.");
    }
    return TokenFile{tokens, "NumPy"};
  }
  if (IsLlmC(head)) return ParseLlmC(file);
  if (const std::optional<std::string> name = FindMegatronIndex(file.name(), options)) {
    TESSERA_ASSIGN_OR_RETURN(const DataFile index, DataFile::Open(*name));
    return ParseMegatron(file, index);
  }
  return ParseHeaderless(file, options);
}

absl::StatusOr<TokenFile> Open(const std::string& name, const TokenFileOptions& options) {
  const absl::StatusOr<DataFile> file = DataFile::Open(name);
  if (std::error_code error; !file.ok() && fs::is_directory(name, error)) {
    return BadInput(name, " is a folder. For the files in it, write a pattern such as \"",
                    absl::Utf8SafeCEscape((fs::path(name) / "*.txt").string()), "\".");
  }
  TESSERA_RETURN_IF_ERROR(file.status());
  TESSERA_ASSIGN_OR_RETURN(const std::string head, file->ReadHead(kMagicBytes));
  if (IsSidecar(name) || IsMegatronIndex(head)) {
    return BadInput(name, " is a mask or an index. Name the file of tokens that is beside it.");
  }
  const bool is_text = absl::EndsWithIgnoreCase(name, ".txt") && !IsNumpy(head) && !IsLlmC(head);
  if (is_text && options.has_tokenizer) return BadInput(name, kNeedsTokens);
  // Ignore sidecars with the same stem: they belong to the tokenized version of this text.
  if (is_text) return TokenFile{TokenArray(*file, 0, file->size(), {})};
  TESSERA_ASSIGN_OR_RETURN(TokenFile parsed, Parse(*file, head, options));
  TESSERA_RETURN_IF_ERROR(AddSidecars(parsed, options));
  return parsed;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> FindDataFiles(const std::vector<std::string>& patterns) {
  std::vector<std::string> all;
  for (const std::string& pattern : patterns) {
    TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> names, Expand(pattern));
    all.insert(all.end(), names.begin(), names.end());
  }
  return all;
}

bool IsUntokenized(const std::string& name) {
  const auto has_any = [](const fs::path& path, std::initializer_list<const char*> extensions) {
    return std::ranges::count(extensions, path.extension()) > 0;
  };
  fs::path path = absl::AsciiStrToLower(name);
  if (has_any(path, {".gz", ".bz2", ".xz", ".zst"})) path.replace_extension();
  if (IsSidecar(name) || !has_any(path, {".txt", ".md", ".rst", ".json", ".jsonl", ".ndjson",
                                         ".csv", ".tsv", ".parquet", ".arrow", ".feather"})) {
    return false;
  }
  const std::string head = ReadStart(name).value_or("");
  return !IsNumpy(head) && !IsLlmC(head);
}

absl::StatusOr<std::vector<TokenFile>> OpenTokenFiles(const std::vector<std::string>& patterns,
                                                      const TokenFileOptions& options) {
  TESSERA_ASSIGN_OR_RETURN(const std::vector<std::string> names, FindDataFiles(patterns));
  std::vector<TokenFile> files;
  for (const std::string& name : names) {
    TESSERA_ASSIGN_OR_RETURN(files.emplace_back(), Open(name, options));
  }
  return files;
}

}  // namespace tessera
