#include "trainer/data/open_files.h"

#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "parallel/status.h"
#include "trainer/data/headerless.h"
#include "trainer/data/llm_c.h"
#include "trainer/data/megatron.h"
#include "trainer/data/numpy.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// These replace the extension of the file that they go with.
constexpr const char* kMask = ".mask.npy";
constexpr const char* kStarts = ".starts.npy";
constexpr const char* kMegatronIndex = ".idx";

bool IsCompanion(const std::string& name) {
  return name.ends_with(kMask) || name.ends_with(kStarts) || name.ends_with(kMegatronIndex);
}

std::optional<std::string> Beside(const std::string& name, const char* extension) {
  const fs::path path = fs::path(name).replace_extension(extension);
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error)) ? std::optional(path.string()) : std::nullopt;
}

absl::StatusOr<std::vector<std::string>> Expand(const std::string& pattern) {
  std::error_code error;
  if (fs::exists(pattern, error)) return std::vector{pattern};  // Even with a [ in it.
  if (absl::StrContains(pattern, "**")) {
    return BadInput("\"", pattern,
                    "\" has a **, but a pattern does not descend into folders. List one for each "
                    "depth, such as [\"a/*.txt\", \"a/*/*.txt\"].");
  }
  glob_t found{};
  const absl::Cleanup free_found = [&] { globfree(&found); };
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_TILDE, nullptr, &found) != 0) {
    return BadInput("No file matches \"", pattern, "\"",
                    pattern.starts_with('/') || pattern.starts_with('~')
                        ? ""
                        : " in " + fs::current_path(error).string(),
                    ".");
  }
  std::vector<std::string> names(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  if (!std::ranges::all_of(names, IsCompanion)) std::erase_if(names, IsCompanion);
  std::ranges::sort(names);  // By bytes: the locale may differ between hosts.
  return names;
}

absl::StatusOr<TokenFile> Parse(const MappedFile& file, const TokenFileOptions& options) {
  if (IsNumpy(file)) {
    TESSERA_ASSIGN_OR_RETURN(const TokenArray tokens, ParseNumpy(file));
    if (tokens.type().is_bool) {
      return BadInput(file.name,
                      " holds booleans, and not tokens. The label mask of NAME.npy goes into NAME",
                      kMask, ".");
    }
    return TokenFile{tokens, "NumPy"};
  }
  if (IsLlmC(file)) return ParseLlmC(file);
  if (const std::optional<std::string> name = Beside(file.name, kMegatronIndex);
      name && file.name.ends_with(".bin")) {
    TESSERA_ASSIGN_OR_RETURN(const MappedFile index, MappedFile::Open(*name));
    return ParseMegatron(file, index);
  }
  return ParseHeaderless(file, options);
}

absl::StatusOr<TokenArray> OpenNumpy(const std::string& name) {
  TESSERA_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(name));
  return ParseNumpy(file);
}

absl::Status AddCompanions(TokenFile& file) {
  const auto mismatch = [&](const std::string& name) {
    return BadInput(name, " does not go with the ", file.tokens.size(), " tokens of ", file.name(),
                    ". Write both again.");
  };
  if (const std::optional<std::string> name = Beside(file.name(), kMask)) {
    TESSERA_ASSIGN_OR_RETURN(const TokenArray mask, OpenNumpy(*name));
    if (mask.size() != file.tokens.size()) return mismatch(*name);
    file.mask = mask;
  }
  if (const std::optional<std::string> name = Beside(file.name(), kStarts)) {
    TESSERA_ASSIGN_OR_RETURN(const TokenArray starts, OpenNumpy(*name));
    if (starts.size() == 0 || starts[starts.size() - 1] != file.tokens.size()) {
      return mismatch(*name);
    }
    file.examples = {*name, starts.size() - 1,
                     [starts](int64_t example) { return starts[example]; }};
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenFile> Open(const std::string& name, const TokenFileOptions& options) {
  if (std::error_code error; fs::is_directory(name, error)) {
    return BadInput(name, " is a folder. For the files in it, write a pattern such as \"",
                    (fs::path(name) / "*.txt").string(), "\".");
  }
  TESSERA_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(name));
  if (IsCompanion(name) || IsMegatronIndex(file)) {
    return BadInput(name, " is a mask or an index. Name the file of tokens that is beside it.");
  }
  const bool is_text = absl::EndsWithIgnoreCase(name, ".txt") && !IsNumpy(file) && !IsLlmC(file);
  if (is_text && options.has_tokenizer) return BadInput(name, kNeedsTokens);
  // Any companions of that stem are those of what tokenize has made of it.
  if (is_text) return TokenFile{TokenArray(file, 0, std::ssize(file.bytes), {})};
  TESSERA_ASSIGN_OR_RETURN(TokenFile parsed, Parse(file, options));
  TESSERA_RETURN_IF_ERROR(AddCompanions(parsed));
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
